"""Train with Accelerate and gradient accumulation. Start it with python, torchrun or `accelerate launch`."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cloudckpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uri", nargs="?", default="runs/accelerate")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=4)
    torch.manual_seed(0)
    points = torch.randn(512, 16)
    loader = DataLoader(TensorDataset(points, points[:, :3].argmax(1)), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}
    with cloudckpt.Checkpointer(arguments.uri, keep_last=2) as ckpt:
        for epoch, batches in ckpt.epochs(state, loader, arguments.epochs, accumulate=4):
            for x, y in batches:
                with accelerator.accumulate(model):
                    loss = nn.functional.cross_entropy(model(x), y)
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
