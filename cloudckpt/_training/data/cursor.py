"""A position in a loader that can be saved, and from which the same batches follow."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from cloudckpt._device.torch_compat import SNAPSHOT_LAG
from cloudckpt._distributed.communicator import get_world_size
from cloudckpt._errors import MismatchError
from cloudckpt._training.data.determinism import (
    GENERATOR_TYPES,
    GeneratorStates,
    find_generators,
    use_seed,
)
from cloudckpt._training.data.reader import (
    LoaderReader,
    Remainder,
    StreamPosition,
    find_data_loaders,
    get_known_length,
)
from cloudckpt._training.data.sampling import (
    SampleOrder,
    describe_sampler,
    get_index_sampler,
    measure_length,
    skip_samples,
)

_log = logging.getLogger("cloudckpt")


class LoaderCursor(LoaderReader):
    """A reader whose position can be saved, and restored with other ranks, workers or another batch size."""

    def __init__(self, loader: Iterable[Any], *, split_between_ranks: bool = True) -> None:
        super().__init__(loader)
        self._split_between_ranks = split_between_ranks
        self._order: tuple[SampleOrder, int] | None = None

    def state_dict(self) -> dict[str, Any]:
        stream, remainder = self._get_stream_position(), self._remainder
        order, stride = self._describe_order()
        state = {
            "seed": self._seed,
            "epoch": self.epoch,
            "index": self.index,
            **self._get_layout(),
            "workers": self._worker_count,
            "order": list(remainder.order if remainder else order),
            "stride": stride,
            "remainder": [remainder.sample_count, remainder.first_index] if remainder else None,
            "generators": self._generators_at_epoch_start,
            "loader": stream.loader_state,
            "draws": dict(sorted(stream.draws.items())),
            "ended": stream.finished_workers,
        }
        needs_epoch_start = not self.index or any(stream.draws.values())
        return state | (
            {"left": self._epoch_end_state} if self._epoch_end_state and needs_epoch_start else {}
        )

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """If no position yields each remaining sample once, raise if `strict`, and else approximate it."""
        self._seed, self.epoch, self._iterator = state["seed"], state["epoch"], None
        self._load_generator_states(state["generators"])
        self.seek(state["index"])
        self._worker_count = getattr(self._original_loader, "num_workers", 0)
        if self.index:
            self._stream = StreamPosition(state["loader"], state.get("draws", {}), state["ended"])
            if self._is_adaptable and (self._is_stateful or self._replay_sampler is None):
                self._worker_count = state["workers"]  # each worker has its own share of this epoch
            if state.get("remainder"):
                self._remainder = Remainder(SampleOrder(*state["order"]), *state["remainder"])
        layout = self._get_layout() | {"workers": self._worker_count, "stride": self._describe_order()[1]}
        changes = [
            f"{key} from {state[key]} to {new}" for key, new in layout.items() if state.get(key, new) != new
        ]
        self._epoch_end_state = None if changes else state.get("left")
        self._must_load_epoch_end_state = self._epoch_end_state is not None
        if changes and self.index and not self._convert_position(state):
            problem = (
                f"The checkpoint is {state['index']} batches into epoch {self.epoch}, and this launch "
                f"changes {changes[0]}. The loader cannot continue that epoch with each sample once."
            )
            if strict and (state["ranks"] == layout["ranks"] or self._has_finite_samples(state)):
                raise MismatchError(
                    f"{problem} Relaunch with the earlier settings until the epoch ends, or pass "
                    "strict=False to continue at about the same sample."
                )
            _log.warning("%s It continues at about the same sample.", problem)

    def _has_finite_samples(self, state: dict[str, Any]) -> bool:
        """Whether an epoch is known to use samples up. An endless stream of random draws loses none."""
        if any(getattr(sampler, "replacement", False) is True for sampler in self._get_samplers()):
            return False
        has_ended = self.epoch > 0
        return (
            has_ended
            or self._is_resumable_state(state["loader"])
            or measure_length(self._original_loader) > 0
        )

    def _load_generator_states(self, states: GeneratorStates | list[Any]) -> None:
        generators = self._generators
        generators.refresh_generators()
        if isinstance(states, list):  # before format version 3: the components' attributes, in order
            values = (v for c in self._get_components() for v in getattr(c, "__dict__", {}).values())
            ids = dict.fromkeys(id(value) for value in values if type(value) in GENERATOR_TYPES)
            by_id = dict(zip(ids, states, strict=False))
            states = {path: by_id[id(g)] for path, g in generators.by_path.items() if id(g) in by_id}
        for loader in (
            find_data_loaders(self._original_loader) if self.epoch and self._replay_sampler is None else ()
        ):
            if not (self._has_started or loader.num_workers) and find_generators(dataset=loader.dataset):
                # A map-style dataset may draw a fixed value for its first sample, as it did in epoch 0.
                with suppress(Exception), generators.use_loading_states(), use_seed(0):
                    loader.dataset[0]
        generators.states = generators.states | states
        with generators.use_loading_states():  # this validates the states, and converts them to plain data
            pass
        self._generators_at_epoch_start = generators.states

    def _convert_position(self, state: dict[str, Any]) -> bool:
        """Convert the loaded position to this launch's layout. Returns whether the result is exact."""
        layout, (order, stride) = self._get_layout(), self._describe_order()
        saved_order = SampleOrder(*state.get("order", order))
        old_size, new_size = (each["ranks"] * each["batch_size"] for each in (state, layout))
        saved_stride = state.get("stride") or stride * old_size / new_size
        _, sample_count, first_index = self._remainder or (None, 0, 0)
        sample_count += round((self.index - first_index) * saved_stride)
        has_same_ranks, stream = state["ranks"] == layout["ranks"], self._stream
        if (
            self._replay_sampler is not None
            and has_same_ranks
            and (saved_stride, old_size) == (stride, new_size)
        ):
            return True
        # Each rank draws its own random order, unless all ranks continue that of a single one.
        is_shared = saved_order.kind != "random" or state["ranks"] == 1 or self._remainder is not None
        self.seek(sample_count // stride)
        # Without a length, nothing shows whether a sampler or a stream divides its samples between ranks.
        is_same_order = saved_order == order and (
            has_same_ranks or order.length > 0 or order.kind == "sharded stream"
        )
        if self._replay_sampler is not None:
            if is_same_order or (
                saved_order.is_standard and is_shared and saved_order.length == order.length
            ):
                sampler = skip_samples(get_index_sampler(self._original_loader), saved_order, sample_count, 0)
                length = get_known_length(self._original_loader)
                self.index = max(1, length - len(sampler) if length else self.index)
                self._remainder = Remainder(saved_order, sample_count, self.index)
                return True
        elif self._is_adaptable and has_same_ranks and self._is_resumable_state(stream.loader_state):
            if not stream.loader_state.get(SNAPSHOT_LAG):  # the state counts samples, not batches
                self.index, self._stream = -(-sample_count // stride), stream
                return True
        elif is_same_order and not sample_count % stride:
            if order.kind not in ("stream", "sharded stream"):
                return True
            # A stream's workers take turns, so each must have yielded whole batches of both sizes.
            count = max(1, self._worker_count)
            if count == max(1, state["workers"]) and not (self.index % count or state["index"] % count):
                return True
        self.seek(state["index"] * old_size // new_size if old_size != new_size else self.index)
        return False

    def _get_layout(self) -> dict[str, int]:
        loader = self._original_loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        size = getattr(loader, "batch_size", None) or getattr(batch_sampler, "batch_size", None)
        return {"ranks": get_world_size() if self._split_between_ranks else 1, "batch_size": size or 1}

    def _describe_order(self) -> tuple[SampleOrder, int]:
        """Return the order of the samples, and how many of them make one batch on every rank."""
        if self._order is None or self._order[0].is_standard:  # a custom sampler's `__len__` may be slow
            self._order = _describe_loader(self._original_loader, self._get_layout()["batch_size"])
        return self._order


def _describe_loader(loader: object, batch_size: int) -> tuple[SampleOrder, int]:
    data_loaders = find_data_loaders(loader)
    if len(data_loaders) != 1:
        return SampleOrder("iterable", measure_length(loader) if batch_size == 1 else 0), batch_size
    dataset: Any = data_loaders[0].dataset
    if not isinstance(dataset, IterableDataset):
        return describe_sampler(get_index_sampler(data_loaders[0]))
    batch_size = data_loaders[0].batch_size or 1
    if type(dataset).__name__ == "IterableDatasetShard":  # Accelerate's, which divides one stream
        return SampleOrder("sharded stream", 0), batch_size * vars(dataset)["num_processes"]
    return SampleOrder("stream", 0), batch_size
