"""Training state that Lightning's checkpoint omits: module flags, pruning masks, totals and data position."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from cloudckpt._errors import ConfigError
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._training.data.batches import Batches

type _FlagKey = tuple[str, str]  # the name of a module or a parameter, and that of its attribute

_log = logging.getLogger("cloudckpt")


class ModuleFlags:
    """Tracks which parameters are frozen and which modules are in eval mode, as fine-tuning changes.

    Only what training has changed is stored. So a relaunch may still build the model with other flags.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial_values = {key: getattr(owner, key[1]) for key, owner in self._iterate_flags()}

    def _iterate_flags(self) -> Iterator[tuple[_FlagKey, Any]]:
        for name, parameter in self._model.named_parameters():
            yield (name.removesuffix("_orig"), "requires_grad"), parameter  # pruning renames it
        for name, module in self._model.named_modules():
            for attribute in ("training", "track_running_stats"):
                if attribute in vars(module):
                    yield (name, attribute), module

    def get_changed_flags(self) -> dict[_FlagKey, bool]:
        current = ((key, getattr(owner, key[1])) for key, owner in self._iterate_flags())
        return {key: value for key, value in current if value != self._initial_values.get(key, value)}

    def restore_flags(self, changed: dict[_FlagKey, bool]) -> None:
        for key, owner in self._iterate_flags():
            if key in changed:
                setattr(owner, key[1], changed[key])
                self._initial_values[key] = not changed[key]


class PruningMasks:
    """The masks of `ModelPruning`, the weights under them, and those that a lottery ticket resets to.

    Lightning loads the plain weights into a model that is not pruned. `restore_masks` then prunes it.
    """

    def __init__(self, model: nn.Module, callbacks: list[Any]) -> None:
        self._model, self._callbacks = model, callbacks

    def get_state(self) -> dict[str, Any] | None:
        if not self._callbacks:
            return None
        buffers = dict(self._model.named_buffers())
        masked = {
            name: (parameter.detach(), buffers[f"{name}_mask"])
            for full_name, parameter in self._model.named_parameters()
            if (name := full_name.removesuffix("_orig")) != full_name and f"{name}_mask" in buffers
        }
        # Once Lightning has reset to a weight on the same device, the two share their memory.
        starts = [
            None if initial.is_set_to(target) else initial.detach()
            for initial, target in self._iterate_lottery_weights()
        ]
        return {"masked": masked, "starts": starts}

    def remove_masks(self, state: dict[str, Any], weights: dict[str, Any]) -> None:
        """Take the masks out of the model and out of the `weights` that Lightning is about to load."""
        for callback in self._callbacks:
            callback.make_pruning_permanent(self._model)
        for name in state["masked"]:
            if f"{name}_mask" in weights:
                weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")

    @torch.no_grad()
    def restore_masks(self, state: dict[str, Any]) -> None:
        if not self._callbacks:
            return
        for path, (weight, mask) in state["masked"].items():
            parameter = self._model.get_parameter(path).copy_(weight)
            module, _, name = path.rpartition(".")
            prune.custom_from_mask(self._model.get_submodule(module), name, mask.to(parameter.device))
        for (initial, target), start in zip(self._iterate_lottery_weights(), state["starts"], strict=False):
            initial.data = target.data if start is None else start.to(initial.device)

    def _iterate_lottery_weights(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each weight that a lottery ticket resets to, with the current one."""
        for callback in self._callbacks:
            for layer in (callback._original_layers or {}).values():
                for index, name in layer["names"]:
                    module = callback._parameters_to_prune[index][0]
                    yield getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name))


class EpochTotals:
    """The running totals of `self.log(on_epoch=True)`."""

    def __init__(self, results: Any) -> None:
        self.results = results
        self.pending_totals: dict[str, dict[str, torch.Tensor]] = {}  # restored, and not logged to again yet

    def get_state(self) -> dict[str, dict[str, torch.Tensor]]:
        return self.pending_totals | {
            key: {name: total.detach() for name, total in metric.metric_state.items()}
            for key, metric in self.results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def update_metrics(
        self, update: Callable[[str, Any, int], None], key: str, value: Any, batch_size: int
    ) -> None:
        """Lightning makes a total when its first value is logged, so only then can it be restored."""
        for name, total in self.pending_totals.pop(key, {}).items():
            setattr(self.results[key], name, total.to(value.device))
        update(key, value, batch_size)


def get_metric_states(model: nn.Module) -> dict[str, Any]:
    """Return the states of the TorchMetrics metrics in `model`, omitting any with a non-tensor value."""
    states = {}
    for name, metric in _iterate_metrics(model):
        if metric.update_called:
            totals = {key: _pack_total(total) for key, total in metric.metric_state.items()}
            if all(total is not None for total in totals.values()):
                states[name] = {"updates": metric.update_count, "totals": totals}
    return states


def restore_metric_states(model: nn.Module, states: dict[str, Any]) -> None:
    for name, metric in _iterate_metrics(model):
        if name in states:
            metric.reset()
            metric._update_count = states[name]["updates"]
            for key, total in states[name]["totals"].items():
                setattr(metric, key, _unpack_total(total, metric.device))


def _iterate_metrics(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each name includes the class and the sizes, so a metric that a relaunch has changed is reset."""
    from torchmetrics import Metric  # here, so that a missing Lightning is named first

    for path, module in model.named_modules():
        if isinstance(module, Metric):
            sizes = {key: tuple(getattr(start, "shape", ())) for key, start in module._defaults.items()}
            yield f"{path}: {type(module).__name__} {sizes}", module


def _pack_total(total: Any) -> Any:
    """A list gains a tensor at each step, so it is stored as two: all the elements, and all the shapes."""
    tensors = total if isinstance(total, list) else [total]
    if not all(type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in tensors):
        return None
    if not isinstance(total, list):
        return total.detach()
    if len({(tensor.dtype, tensor.ndim, tensor.device) for tensor in tensors}) != 1:
        return None if tensors else ()
    shapes = torch.tensor([tensor.shape for tensor in tensors], dtype=torch.int64)
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]), shapes


def _unpack_total(total: Any, device: torch.device) -> Any:
    if isinstance(total, torch.Tensor):
        return total.to(device, copy=True)  # metrics of a collection may have shared it
    if not total:
        return []
    elements, shapes = total[0].to(device), total[1].tolist()
    tensors = elements.split([math.prod(shape) for shape in shapes])
    return [tensor.view(shape) for tensor, shape in zip(tensors, shapes, strict=True)]


class LoaderTracker:
    """Tracks the training loaders. If each epoch iterates the same DataLoaders, it wraps them in `Batches`.

    Other loaders are left to Lightning, which keeps the position of those that have a state dict.
    """

    def __init__(self, trainer: Any, position: Any, sampler_seeds: list[int]) -> None:
        self._fit_loop = loop = trainer.fit_loop
        self._loaders = list(loop._combined_loader.flattened)
        self._wrapped_loaders: list[_LightningBatches] = []
        self._states_before_prefetch: list[Any] | None = None  # one for each loader
        if isinstance(trainer.train_dataloader, Batches):
            raise ConfigError(
                "Lightning cannot split Batches between ranks or epochs. Give fit() the DataLoader itself: "
                "CloudCheckpoint keeps its position."
            )
        samplers = (getattr(loader, "sampler", None) for loader in self._loaders)
        self.samplers = [sampler for sampler in samplers if isinstance(sampler, DistributedSampler)]
        for sampler, seed in zip(self.samplers, sampler_seeds, strict=False):
            sampler.seed = seed  # Lightning has given it this launch's `seed_everything`
        if not self._can_wrap_loaders(trainer):
            return
        loop._data_fetcher.teardown()  # Lightning has started the loaders' workers already
        self._wrapped_loaders = [_LightningBatches(loader, trainer.current_epoch) for loader in self._loaders]
        # Assign in place, so that `trainer.train_dataloader` does not change.
        loop._combined_loader.flattened[:] = self._wrapped_loaders
        iter(loop._data_fetcher)
        if position is not None:
            positions = position if isinstance(position, list) else [position]
            for batches, loader_position in zip(self._wrapped_loaders, positions, strict=False):
                batches.load_state_dict(loader_position)

    def close(self) -> None:
        """Unwrap the loaders. This stops the workers, which Lightning cannot reach inside `Batches`."""
        self._fit_loop._combined_loader.flattened[:], self._wrapped_loaders = self._loaders, []

    def _can_wrap_loaders(self, trainer: Any) -> bool:
        loaders = self._loaders
        return (
            all(_is_map_style_loader(loader) for loader in loaders)
            and not trainer.reload_dataloaders_every_n_epochs
            and self._fit_loop._combined_loader._mode != "max_size"  # it needs to see each loader end
            # A loader with a state may carry it from an incomplete epoch into the next.
            and (
                not any(map(get_state_accessor, loaders))
                or [trainer.num_training_batches] == [len(loader) for loader in loaders]
            )
        )

    @property
    def is_tracked_by_lightning(self) -> bool:
        return not self._wrapped_loaders and any(map(get_state_accessor, self._loaders))

    def warn_if_position_is_lost(self) -> None:
        if not self._wrapped_loaders and not all(map(get_state_accessor, self._loaders)):
            _log.warning(
                "The run goes on in mid-epoch, but Lightning reads the epoch's data from its start again. "
                "To keep the position in a stream, give its dataset a state dict and read it with "
                "torchdata's StatefulDataLoader."
            )

    def begin_epoch(self) -> None:
        for batches in self._wrapped_loaders:
            batches.begin_epoch()
        # A loader that was left half read would resume from there instead of restarting.
        fetcher = self._fit_loop._data_fetcher
        self._record_loader_states(is_ahead=fetcher.length is None and fetcher.done)

    def begin_batch(self) -> None:
        self._record_loader_states(is_ahead=bool(getattr(self._fit_loop._data_fetcher, "batches", None)))

    def _record_loader_states(self, is_ahead: bool) -> None:
        """Without a length, Lightning reads one batch ahead, and a resume would skip that batch."""
        self._states_before_prefetch = None
        if is_ahead and self.is_tracked_by_lightning:
            self._states_before_prefetch = copy.deepcopy(self._fit_loop._combined_loader._state_dicts())

    def extract_position(self, checkpoint: dict[str, Any]) -> Any:
        """Return the position to store with `checkpoint`, and correct Lightning's own record of it."""
        loop_state = checkpoint["loops"]["fit_loop"]["state_dict"]
        if self._wrapped_loaders:
            del loop_state["combined_loader"]
            return self._wrapped_loaders if len(self._wrapped_loaders) > 1 else self._wrapped_loaders[0]
        if self._states_before_prefetch is not None:
            loop_state["combined_loader"] = self._states_before_prefetch
        return None


def _is_map_style_loader(loader: object) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and length_hint(loader) > 0
    )


class _LightningBatches(Batches[Any]):
    def __init__(self, loader: Any, epoch: int) -> None:
        super().__init__(loader)
        self._cursor.epoch = epoch  # for `set_epoch`, where a file of Lightning's own has been resumed

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # Lightning would call `set_epoch` on the sampler, with its own epoch

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursor.load_state_dict(state, strict=False)  # the callback has no `strict` to turn off

    def begin_epoch(self) -> None:
        """Skip the batches that the previous epoch left unread, as with `limit_train_batches`."""
        if self._cursor.index and self._cursor.is_known_to_have_more:
            self._cursor.advance_epoch()
