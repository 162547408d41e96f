"""A small GAN with an optimizer for each module. The state may nest dicts and lists."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus

import cloudckpt


def build_network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uri", default="runs/optimizer_per_module")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    torch.manual_seed(0)
    generator, critic = build_network(4, 1), build_network(1, 1)
    modules = {"generator": generator, "critic": critic}
    optimizers = {name: torch.optim.Adam(module.parameters(), 0.002) for name, module in modules.items()}

    def update_module(name: str, loss: torch.Tensor) -> None:
        optimizers[name].zero_grad()
        loss.mean().backward()
        optimizers[name].step()

    with cloudckpt.Checkpointer(args.uri, every=200, keep_last=2) as ckpt:
        # Saves fall between steps, so never between the two updates.
        for _ in ckpt.loop({"modules": modules, "optimizers": optimizers}, steps=args.steps):
            real, fake = 3 + torch.randn(64, 1), generator(torch.randn(64, 4))
            update_module("critic", softplus(-critic(real)) + softplus(critic(fake.detach())))
            update_module("generator", softplus(-critic(fake)))

    print(f"Real samples have mean 3; generated ones {generator(torch.randn(1000, 4)).mean().item():.4f}")


if __name__ == "__main__":
    main()
