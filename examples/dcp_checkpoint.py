"""FSDP2 training that saves and resumes with torch.distributed.checkpoint.

torchrun --nproc-per-node 2 examples/dcp_checkpoint.py s3://bucket/run-1
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cloudckpt
from cloudckpt.integrations.dcp import StorageReader, StorageWriter


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("uri")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    save_group = dist.new_group(backend="gloo")  # keeps async_save's collectives apart from training's
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def get_state():
        weights, optimizer_state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": optimizer_state}

    with cloudckpt.Checkpointer(args.uri, keep_last=3) as ckpt:
        start, pending_save = 0, None
        reader = StorageReader(ckpt)
        if reader.checkpoint:
            start, loaded = reader.checkpoint.step, get_state()
            dcp.load(loaded, storage_reader=reader)
            set_state_dict(
                model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
            )

        for step in range(start + 1, args.steps + 1):
            # DCP saves no random state, so each batch follows from its step and rank.
            torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
            x = torch.randn(32, 16)
            nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True).sin()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % args.every == 0 or step == args.steps:
                if pending_save:
                    pending_save.result()  # one save at a time
                writer = StorageWriter(ckpt, step, final=step == args.steps)
                pending_save = dcp.async_save(get_state(), storage_writer=writer, process_group=save_group)
        if pending_save:
            pending_save.result()

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
