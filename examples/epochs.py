"""Train by epochs, keep the best by validation loss, and stop early. It resumes in mid-epoch."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cloudckpt

MAX_EPOCHS = 100
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 3


def make_dataset(size: int) -> TensorDataset:
    points = torch.randn(size, 16)
    return TensorDataset(points, (points[:, :3] + 0.5 * torch.randn(size, 3)).argmax(1))


@torch.no_grad()
def compute_validation_loss(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    losses = torch.cat([nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in loader])
    model.train()
    return losses.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uri", default="runs/epochs")
    uri = parser.parse_args().uri

    torch.manual_seed(0)
    loader = DataLoader(make_dataset(512), batch_size=32, shuffle=True)
    validation_loader = DataLoader(make_dataset(256), batch_size=64)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)

    # Plain values are restored into the dict, so read them from there.
    state = {"model": model, "optimizer": optimizer, "losses": []}
    with cloudckpt.Checkpointer(uri, best_metric="val_loss", keep_last=2) as ckpt:
        for epoch, batches in ckpt.epochs(state, loader, MAX_EPOCHS):
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

            losses = state["losses"]
            losses.append(compute_validation_loss(model, validation_loader))
            print(f"epoch {epoch}: validation loss {losses[-1]:.4f}")
            ckpt.report(val_loss=losses[-1])  # a new best is saved
            if min(losses) < min(losses[-MAX_EPOCHS_WITHOUT_IMPROVEMENT:]):
                ckpt.stop()  # permanent: a relaunch trains no further

        best = ckpt.restore(state, "best", only="model")
    print(f"Best: step {best.step}, validation loss {compute_validation_loss(model, validation_loader):.4f}")


if __name__ == "__main__":
    main()
