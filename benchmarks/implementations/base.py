"""The base class of the measured implementations, and those that work with any backend."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from benchmarks.backends import Address
from benchmarks.states import State, flatten_tensors, get_state_dicts


@dataclass(frozen=True)
class TransferOptions:
    """Overrides of each implementation's default concurrency and part size."""

    threads: int | None = None
    part_mib: int | None = None


class Implementation:
    """`save` returns when the checkpoint is durable, `restore` when the objects in `state` are loaded."""

    threads = 16
    part_mib = 32
    environment: str | None = None  # its virtual environment, from requirements-<environment>.txt

    def __init__(self, address: Address, device: str, transfer_options: TransferOptions) -> None:
        self.address, self.device, self.transfer_options = address, device, transfer_options
        self.threads = transfer_options.threads or self.threads
        self.part_size = (transfer_options.part_mib or self.part_mib) << 20

    def save(self, step: int, state: State) -> None:
        raise NotImplementedError

    def save_async(self, step: int, state: State) -> "Future[Any]":
        raise NotImplementedError

    def restore(self, step: int, state: State) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Cloudckpt(Implementation):
    @cached_property
    def checkpointer(self) -> Any:
        import cloudckpt

        options = {"endpoint_url": self.address.endpoint} if self.address.endpoint else None
        tuning = (
            cloudckpt.Tuning(concurrency=self.threads)
            if self.transfer_options.threads
            else cloudckpt.Tuning()
        )
        return cloudckpt.Checkpointer(self.address.uri, storage_options=options, tuning=tuning)

    def save(self, step: int, state: State) -> None:
        self.checkpointer.save(step, state)

    def save_async(self, step: int, state: State) -> "Future[Any]":
        future: Future[Any] = self.checkpointer.save_async(step, state)
        return future

    def restore(self, step: int, state: State) -> None:
        self.checkpointer.restore(state)

    def close(self) -> None:
        self.checkpointer.close()


class TorchSave(Implementation):
    """`torch.save` and `torch.load` over some transport."""

    def open_writer(self, address: Address) -> Any:
        raise NotImplementedError

    def open_reader(self, address: Address) -> Any:
        raise NotImplementedError

    def save(self, step: int, state: State) -> None:
        with self.open_writer(self.address / step) as file:
            torch.save(get_state_dicts(state), file)

    def restore(self, step: int, state: State) -> None:
        with self.open_reader(self.address / step) as file:
            saved = torch.load(file, weights_only=True)
        for name, value in state.items():
            value.load_state_dict(saved[name])


class PlainCopy(Implementation):
    """The lower bound of a stall: copies the tensors into reused host buffers, and stores nothing."""

    _pairs: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def save_async(self, step: int, state: State) -> "Future[Any]":
        if self._pairs is None:
            self._pairs = [
                (torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda), tensor)
                for _, tensor in flatten_tensors(get_state_dicts(state))
            ]
        for buffer, tensor in self._pairs:
            buffer.copy_(tensor, non_blocking=True)
        future: Future[Any] = Future()
        future.set_result(None)
        return future
