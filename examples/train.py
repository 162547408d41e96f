"""Train a small transformer on Python's own manual. Stop it any way you like, and run it again."""

import argparse
import logging
from pathlib import Path
from pydoc_data.topics import topics

import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import cloudckpt


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self, context: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.position = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(text) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("config.yaml"))
    parser.add_argument("--uri", help="a directory, s3://bucket/run or gs://bucket/run")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cloudckpt").setLevel(logging.INFO)

    config = yaml.safe_load(args.config.read_text())
    train_config = config["train"]
    if args.uri:
        config["checkpoint"]["uri"] = args.uri

    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()))
    passages = text.unfold(0, train_config["context"] + 1, train_config["context"])
    batches = cloudckpt.Batches(DataLoader(passages, train_config["batch_size"], shuffle=True, num_workers=1))
    model = Transformer(train_config["context"], **config["model"])
    optimizer = torch.optim.AdamW(model.parameters(), train_config["learning_rate"])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}
    with cloudckpt.Checkpointer.from_config(config) as ckpt:
        for step in ckpt.loop(state, steps=args.steps or train_config["steps"]):
            batch = next(batches)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            ckpt.report(loss=loss)
            if (step + 1) % 20 == 0:
                print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
