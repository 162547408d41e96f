"""Score checkpoints beside a running trainer that keeps only its last one.

Run `evaluator.py train` and `evaluator.py score` in either order, or on two machines with a bucket as --uri.
"""

import argparse

import torch
from torch import nn

import cloudckpt


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def compute_loss(model: nn.Module, points: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(points), points.sum(1, keepdim=True).sin())


def train_model(uri: str, steps: int) -> None:
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    # It never reports val_loss. The evaluator's scores decide which checkpoint stays as the best.
    with cloudckpt.Checkpointer(uri, every=100, keep_last=1, best_metric="val_loss") as ckpt:
        for _ in ckpt.loop({"model": model, "optimizer": optimizer}, steps):
            optimizer.zero_grad()
            compute_loss(model, torch.randn(64, 8)).backward()
            optimizer.step()


def score_checkpoints(uri: str) -> None:
    model, points = build_model(), torch.randn(1024, 8, generator=torch.Generator().manual_seed(0))
    for checkpoint in cloudckpt.watch(uri):
        if "val_loss" in checkpoint.metrics:  # by an earlier launch of the evaluator
            continue
        try:
            cloudckpt.tag(uri, checkpoint.id, "scoring", move=True)  # from here on it cannot be pruned
        except cloudckpt.NotFoundError:
            continue  # the trainer has already pruned it
        model.load_state_dict(cloudckpt.load(uri, checkpoint.id, only="model")["model"])
        with torch.no_grad():
            loss = compute_loss(model, points).item()
        cloudckpt.annotate(uri, checkpoint.id, metrics={"val_loss": loss})
        cloudckpt.untag(uri, "scoring")
        print(f"step {checkpoint.step}: validation loss {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "score"])
    parser.add_argument("--uri", default="runs/evaluator")
    parser.add_argument("--steps", type=int, default=20_000)
    arguments = parser.parse_args()
    if arguments.role == "train":
        train_model(arguments.uri, arguments.steps)
    else:
        score_checkpoints(arguments.uri)
