"""FSDP2 training that resumes by itself, on any number of ranks.

torchrun --nproc-per-node 2 examples/distributed.py s3://bucket/run-1
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import cloudckpt


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("uri")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(1024, 16)
    data = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())
    batches = cloudckpt.Batches(
        DataLoader(data, batch_size=32, sampler=DistributedSampler(data), num_workers=1)
    )

    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    # Every rank runs the same lines as a single process would.
    ckpt = cloudckpt.Checkpointer(args.uri, every=100, keep_last=3)
    for step in ckpt.loop({"model": model, "optimizer": optimizer, "batches": batches}, steps=args.steps):
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
