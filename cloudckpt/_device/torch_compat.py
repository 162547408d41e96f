"""Every use of a torch name that is private, or that only some supported versions have.

Each name is resolved at call time, so a missing one breaks one feature and never the import.
"""

import copyreg
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from traceback import FrameSummary
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from cloudckpt._errors import ConfigError
from cloudckpt._format.manifest import ITEM_SIZES


def _require_attribute(owner: object, path: str, feature: str) -> Any:
    """Return the attribute at the dotted `path` of `owner`, or raise a ConfigError that names `feature`."""
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError:
        raise ConfigError(
            f"{feature} needs torch's `{path}`, which torch {torch.__version__} lacks. Upgrade cloudckpt, or "
            "downgrade torch."
        ) from None
    return owner


# Dtypes


def describe_if_missing_dtype(name: str) -> str | None:
    """Return the text for an error if the format supports the dtype `name` and this torch does not."""
    return _describe_missing_dtype(name) if name in ITEM_SIZES and not hasattr(torch, name) else None


def _describe_missing_dtype(name: str) -> str:
    return f"the dtype {name}, which torch {torch.__version__} lacks"


class DtypeTable(dict[str, torch.dtype]):
    """Dtypes by name. Looking up one that the format has and this torch lacks raises ConfigError."""

    def __missing__(self, name: str) -> torch.dtype:
        if name not in ITEM_SIZES:
            raise KeyError(name)
        raise ConfigError(
            f"The checkpoint holds {_describe_missing_dtype(name)}. Upgrade torch, or read the other keys "
            "with only=. `cloudckpt show` lists what each key holds."
        )


# Tensors


def get_version_counter(tensor: torch.Tensor) -> int:
    """Every in-place operation increments it, except fused steps and operations through `.data`."""
    version = getattr(tensor, "_version", None)  # training waits for this, and `_require_attribute` is slow
    feature = "Detecting a write during a save"
    return int(_require_attribute(tensor, "_version", feature)) if version is None else version


def get_coo_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a COO tensor's indices and values. The public methods reject an uncoalesced tensor."""
    feature = "Saving a sparse COO tensor"
    return [_require_attribute(tensor, name, feature)() for name in ("_indices", "_values")]


# Modules

_MODULE_FEATURE = "Saving or restoring a module"
_COMPILED_CHILD = "_orig_mod"
HIDDEN_WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def get_submodules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the children by name. `named_children` would omit the second name of a shared one."""
    children: Mapping[str, nn.Module | None] = _require_attribute(module, "_modules", _MODULE_FEATURE)
    return children


def get_wrapped_child_name(module: nn.Module) -> str | None:
    """Return the name of the wrapped child if `module` is one of torch's wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    children = get_submodules(module)
    if _COMPILED_CHILD in children:
        feature = "Saving or restoring a compiled module"
        if isinstance(module, _require_attribute(torch, "_dynamo.eval_frame.OptimizedModule", feature)):
            return _COMPILED_CHILD
    # These wrappers remove their own name from the keys, and may contain other wrappers.
    return next((name for name in HIDDEN_WRAPPER_NAMES if name in children), None)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside DDP, `torch.compile` and Lightning Fabric's wrapper.

    A wrapper that contributes to the state dict is not removed.
    """
    if type(module).__name__ == "_FabricModule":  # its state dict methods only delegate
        return unwrap_module(module.module)  # type: ignore[arg-type]
    hook_attributes = ("_state_dict_hooks", "_state_dict_pre_hooks")
    while (child := get_wrapped_child_name(module)) and len(get_submodules(module)) == 1:
        has_hooks = any(get_load_hook_origins(module)) or any(
            _require_attribute(module, name, _MODULE_FEATURE) for name in hook_attributes
        )
        if has_hooks or get_own_tensors(module) or overrides_method(module, "state_dict", "load_state_dict"):
            break
        module = module.get_submodule(child)
    return module


def overrides_method(module: nn.Module, *methods: str) -> bool:
    """Whether `module` overrides any of these methods of `nn.Module`."""
    return any(
        getattr(getattr(module, name), "__func__", None)
        is not _require_attribute(nn.Module, name, _MODULE_FEATURE)
        for name in methods
    )


def get_own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers of `module`, excluding those of its children."""
    parameters = _require_attribute(module, "_parameters", _MODULE_FEATURE)
    tensors = (*parameters.items(), *_get_persistent_buffers(module).items())
    return {name: tensor for name, tensor in tensors if tensor is not None}


def get_unset_buffers(module: nn.Module) -> list[str]:
    """Return the names of the persistent buffers of `module` itself that are None."""
    return [name for name, buffer in _get_persistent_buffers(module).items() if buffer is None]


def _get_persistent_buffers(module: nn.Module) -> dict[str, Any]:
    buffers = _require_attribute(module, "_buffers", _MODULE_FEATURE)
    non_persistent = _require_attribute(module, "_non_persistent_buffers_set", _MODULE_FEATURE)
    return {name: buffer for name, buffer in buffers.items() if name not in non_persistent}


def get_load_hook_origins(module: nn.Module) -> tuple[list[str], list[str]]:
    """Return the Python modules of the hooks that `module` itself runs before, and after, loading."""
    pre_hooks = _require_attribute(module, "_load_state_dict_pre_hooks", _MODULE_FEATURE)
    before = [getattr(hook, "hook", hook) for hook in pre_hooks.values()]
    if overrides_method(module, "_load_from_state_dict"):
        before.append(module._load_from_state_dict)
    after = _require_attribute(module, "_load_state_dict_post_hooks", _MODULE_FEATURE).values()
    origins = [[getattr(hook, "__module__", None) or "" for hook in hooks] for hooks in (before, after)]
    return origins[0], origins[1]


def add_load_pre_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """TorchScript modules run load pre-hooks, but reject the public method that registers one."""
    register = _require_attribute(nn.Module, "_register_load_state_dict_pre_hook", _MODULE_FEATURE)
    handle: RemovableHandle = register(module, hook)
    return handle


# Optimizers and schedulers

_ZERO_FEATURE = "Saving or restoring a ZeroRedundancyOptimizer"


def get_load_hook_flags(optimizer: Any) -> tuple[bool, bool]:
    """Return whether `optimizer` has `load_state_dict` pre-hooks, and whether it has post-hooks."""
    if not hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):  # a wrapper that skips `Optimizer.__init__`
        return False, False
    names = "_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"
    before, after = (bool(_require_attribute(optimizer, name, "Restoring an optimizer")) for name in names)
    return before, after


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(_require_attribute(optimizer, "_optimizer_step_pre_hooks", "overlap=True"))


def find_state_dtype_context() -> Any:
    """Return the context manager that controls casts in `Optimizer.load_state_dict`, or None if absent."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", None)


def zero_overlaps_with_ddp(zero: Any) -> bool:
    return bool(_require_attribute(zero, "_overlap_with_ddp", _ZERO_FEATURE))


@contextmanager
def skip_zero_gather(zero: Any) -> Iterator[None]:
    """Make `state_dict()` act as if it had gathered this rank's state, and empty ones from other ranks."""
    gathered = _require_attribute(zero, "_all_state_dicts", _ZERO_FEATURE)
    partition = _require_attribute(zero, "_partition_parameters", _ZERO_FEATURE)()
    state_dicts = [{"state": {}, "param_groups": groups} for groups in partition]
    state_dicts[zero.rank] = zero.optim.state_dict()
    zero._all_state_dicts = state_dicts
    try:
        yield
    finally:
        zero._all_state_dicts = gathered


def clear_zero_partition(zero: Any) -> None:
    _require_attribute(zero, "_clear_cache", _ZERO_FEATURE)()


# Data loaders

SNAPSHOT_LAG = "_steps_since_snapshot"  # torchdata loads that many batches again when it resumes
_WORKER_WAIT_METHODS = ("_try_get_data", "_shutdown_workers")


def clear_loader_iterator(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Prevent the copy of a loader from sharing the original's workers."""
    if loader.persistent_workers:
        _require_attribute(loader, "_iterator", "Batches over a loader with persistent_workers")
    vars(loader).update(_iterator=None, _initial_iter_for_state_dict=False)  # the second is torchdata's


def has_loader_started(loader: torch.utils.data.DataLoader[Any]) -> bool:
    """Whether a stateful loader can return its state dict without starting its workers."""
    return getattr(loader, "_iterator", None) is not None


class LoaderView(NamedTuple):
    """The parts of a DataLoader, or of an iterator over one."""

    dataset: Any
    index_sampler: Any
    batch_count: int | None = None  # the batches that an iterator has yielded
    sources: tuple[Any, Any] | None = None  # without workers, the iterators of its sampler and its stream


def get_loader_view(value: Any) -> LoaderView | None:
    if issubclass(type(value), torch.utils.data.DataLoader) and "sampler" in vars(value):
        return LoaderView(
            value.dataset, value.sampler if value.batch_sampler is None else value.batch_sampler
        )
    if issubclass(type(value), torch.utils.data.dataloader._BaseDataLoaderIter):
        with suppress(AttributeError):  # a subclass need not call the constructor
            stream = getattr(getattr(value, "_dataset_fetcher", None), "dataset_iter", None)
            sources = None if value._num_workers else (value._sampler_iter, stream)
            return LoaderView(value._dataset, value._index_sampler, value._num_yielded, sources)
    return None


@cache
def install_loader_read_hook(hook: Callable[[Any, Any], None]) -> None:
    """Call `hook` with each batch that an iterator over any DataLoader yields, after that iterator."""
    iterator_type: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    read_batch = iterator_type.__next__

    def __next__(iterator: Any) -> Any:
        hook(iterator, batch := read_batch(iterator))
        return batch

    iterator_type.__next__ = __next__


def skip_loader_indices(iterator: Any, batch_count: int) -> bool:
    """Advance a DataLoader's iterator without loading. Returns False if it has workers, which read ahead."""
    if type(iterator) is not torch.utils.data.dataloader._SingleProcessDataLoaderIter:
        return False
    iterator._num_yielded += sum(1 for _ in zip(range(batch_count), iterator._sampler_iter, strict=False))
    return True


def install_sigchld_handler() -> None:
    """Install torch's SIGCHLD handler now, if `is_waiting_for_dead_worker` can work with this torch."""
    feature = "Finishing a step after a preemption has killed a DataLoader's workers"
    for method in _WORKER_WAIT_METHODS:
        _require_attribute(torch.utils.data, f"dataloader._MultiProcessingDataLoaderIter.{method}", feature)
    _require_attribute(torch.utils.data, "_utils.signal_handling._set_SIGCHLD_handler", feature)()


def is_waiting_for_dead_worker(frame: FrameType | None) -> bool:
    """Whether the stack of `frame` is inside a loader that has a dead worker."""
    while frame is not None:
        if frame.f_code.co_name in _WORKER_WAIT_METHODS:
            workers = getattr(frame.f_locals.get("self"), "_workers", ())
            return any(worker.exitcode for worker in workers)
        frame = frame.f_back
    return False


# Ranks and DTensors

_DTENSOR_FEATURE = "Saving or restoring a DTensor"


def torchrun_has_shutdown_timeout() -> bool:
    """The torchrun of torch 2.10 kills its ranks 30 s after a signal, which is not configurable."""
    from torch.distributed.launcher.api import LaunchConfig  # slow to import

    return hasattr(LaunchConfig, "shutdown_timeout")


def make_gloo_options(address: str, timeout: timedelta) -> Any:
    """Options to bind one gloo group to `address`. The public environment variable would bind all groups."""
    feature = "A Checkpointer on several ranks"
    options = _require_attribute(dist, "ProcessGroupGloo._Options", feature)()
    device = _require_attribute(dist, "ProcessGroupGloo.create_device", feature)(hostname=address)
    for name, value in {"_devices": [device], "_timeout": timeout}.items():
        _require_attribute(type(options), name, feature)
        setattr(options, name, value)
    return options


def get_local_tensor(dtensor: Any) -> torch.Tensor:
    """Return the DTensor's local tensor. `to_local` would go through autograd."""
    local: torch.Tensor = _require_attribute(dtensor, "_local_tensor", _DTENSOR_FEATURE)
    return local


def get_local_chunks(dtensor: Any) -> list[Any]:
    """Return the `offsets` and `sizes` of the regions that this rank holds."""
    chunks: list[Any] = _require_attribute(dtensor, "__create_chunk_list__", _DTENSOR_FEATURE)()
    return chunks


def is_strided_shard(placement: object) -> bool:
    """Whether this is the placement that FSDP2 uses on top of tensor parallelism."""
    return hasattr(placement, "split_factor")


def split_by_placement(placement: object, tensor: torch.Tensor, rank_count: int) -> list[torch.Tensor]:
    """Return the shard that `placement` assigns to each of `rank_count` ranks."""
    feature = f"{_DTENSOR_FEATURE} that is sharded twice along one dimension"
    split_tensor = _require_attribute(placement, "_split_tensor", feature)
    shards: list[torch.Tensor] = split_tensor(tensor, rank_count, with_padding=False)[0]
    return shards


def get_submesh_ranks(mesh: Any) -> list[list[int]]:
    """Return the ranks of `mesh`, and of every other slice of its parent along the same dimensions."""
    rank_map = _require_attribute(mesh, "_rank_map", _DTENSOR_FEATURE)
    slices = _require_attribute(mesh, "_layout.remap_to_tensor", _DTENSOR_FEATURE)(rank_map).flatten(1)
    ranks: list[list[int]] = slices.tolist()
    return ranks


# torch.distributed.checkpoint


def register_frame_reducer() -> None:
    """Make tracebacks picklable, since DCP pickles an error's traceback for the other ranks.

    Since Python 3.13 a frame summary holds its code object, which torch 2.10 does not remove, so "cannot
    pickle code objects" would replace every error.
    """
    if sys.version_info >= (3, 13):
        copyreg.pickle(FrameSummary, _reduce_frame_summary)


def _reduce_frame_summary(frame: FrameSummary) -> Any:
    return partial(FrameSummary, line=frame.line), (frame.filename, frame.lineno, frame.name)


def add_save_pre_hook(hook: Callable[[Any], None]) -> None:
    """Make `torch.save` call `hook` with its path or file, before it opens that."""
    serialization: Any = torch.serialization
    open_writer = _require_attribute(serialization, "_open_zipfile_writer", "`cloudckpt check`")

    def call_hook_and_open(target: Any) -> Any:
        hook(target)
        return open_writer(target)

    serialization._open_zipfile_writer = call_hook_and_open


def disable_compilation(function: Callable[..., None]) -> Callable[..., None]:
    """Like `torch.compiler.disable`, which imports the compiler at once and not at the first call."""
    disabled: Callable[..., None] = _require_attribute(torch, "_disable_dynamo", "Tracking gradients")(
        function
    )
    return disabled


class FsdpParameter:
    """A parameter of an FSDP2 `module`. Without gradient sync, its `grad` lacks the accumulated gradient."""

    def __init__(self, module: Any, group: Any, parameter: Any) -> None:
        self._module, self._group, self._parameter = module, group, parameter
        self.sharded: torch.Tensor = parameter.sharded_param

    def get_unreduced_gradient(self) -> torch.Tensor | None:
        gradient: torch.Tensor | None = getattr(self._parameter, "unsharded_accumulated_grad", None)
        if gradient is None:
            return getattr(getattr(self._parameter, "_unsharded_param", None), "grad", None)
        return gradient

    def set_unreduced_gradient(self, gradient: torch.Tensor) -> None:
        """This is a collective, if the module has not been unsharded before."""
        if not hasattr(self._parameter, "_unsharded_param"):
            self._module.unshard()
            self._module.reshard()
        unsharded = self._parameter._unsharded_param
        gradient = gradient.to(unsharded.device)
        if hasattr(unsharded, "device_mesh"):  # tensor parallelism below FSDP2
            mesh, placements = unsharded.device_mesh, unsharded.placements
            gradient = sys.modules["torch.distributed.tensor"].DTensor.from_local(
                gradient, mesh, placements, shape=unsharded.shape, stride=unsharded.stride()
            )
        if "unsharded_accumulated_grad" in vars(self._parameter) and gradient.dtype != unsharded.dtype:
            self._parameter.unsharded_accumulated_grad = gradient  # older versions keep `reduce_dtype` here
        else:
            unsharded.grad = gradient

    def is_partly_reduced(self) -> bool:
        """Whether HSDP has reduce-scattered gradients that it has not all-reduced."""
        return getattr(self._group, "_partial_reduce_output", None) is not None


def iter_fsdp_parameters(root: nn.Module) -> Iterator[FsdpParameter]:
    fsdp_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in root.modules() if fsdp_class else ():
        if fsdp_class and isinstance(module, fsdp_class):
            state = module._get_fsdp_state()
            groups = (
                state._fsdp_param_groups
                if hasattr(state, "_fsdp_param_groups")
                else [state._fsdp_param_group]
            )
            for group in filter(None, groups):
                yield from (FsdpParameter(module, group, parameter) for parameter in group.fsdp_params)
