"""Converts a Torch7 graph: modules become state dicts, and tables become dicts or lists."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from cloudckpt._tools.importers.converter import (
    MAX_DEPTH,
    MAX_PATH_LENGTH,
    UnconvertibleValueError,
    ValueConverter,
    join_key_path,
)
from cloudckpt._tools.importers.formats import UnreadableFileError, make_corrupted_error
from cloudckpt._tools.importers.torch7 import LuaNode

# Each is replaced by its first child, since the keys of a checkpoint name no PyTorch wrapper either.
_WRAPPER_CLASSES = ("nn.DataParallelTable", "nn.DataParallel", "nn.GPU", "nn.WeightNorm")
_STATE_FIELDS = ("weight", "bias", "running_mean", "running_var")
# Fields of a module that hold no state: its last input and output, gradients, and working buffers.
_TRANSIENT_FIELD_PATTERN = re.compile(
    r".*(input|output|buffer).*|grad.*|_.*|save_.*|noise|indices|centered|normalized|std|scale|norm"
    r"|sharedClones|flattenedParams|weightDesc",
    re.IGNORECASE,
)


class Torch7Converter(ValueConverter):
    """Builds plain values from a Torch7 graph, with each model as a PyTorch state dict."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        self._module_names: dict[LuaNode, str] = {}
        for model in _iter_root_modules(root):
            for name, module in self._iter_named_modules(model, "", ()):
                self._module_names.setdefault(module, name)

    def convert_node(self, value: Any, path: str) -> Any:
        if not isinstance(value, LuaNode):
            return super().convert_node(value, path)
        if value.kind == "function":
            raise UnconvertibleValueError("a Lua function")
        if _is_module(value):
            return self._build_state_dict(value)
        numbered = value.get_array_values()
        if numbered and len(numbered) == len(value.pairs):
            return self.convert_items(numbered, path)
        return self.convert_pairs(((self._convert_key(key), item) for key, item in value.pairs), path)

    def _convert_key(self, key: Any) -> Any:
        if isinstance(key, LuaNode):
            return self._module_names.get(key, key)  # nn.Optim uses each module as the key of its state
        return int(key) if isinstance(key, float) and key.is_integer() else key

    def _build_state_dict(self, model: LuaNode) -> OrderedDict[str, torch.Tensor]:
        state: OrderedDict[str, torch.Tensor] = OrderedDict()
        for prefix, module in self._iter_named_modules(model, "", ()):
            try:
                tensors = _get_module_state(module)
            except (KeyError, TypeError, ValueError, IndexError, OverflowError, RuntimeError) as error:
                raise make_corrupted_error(
                    f"the fields of {module.kind} {prefix!r} do not fit together"
                ) from error
            for name, tensor in tensors.items():
                state.setdefault(join_key_path(prefix, name), tensor)
        return state

    def _iter_named_modules(
        self, module: LuaNode, name: str, ancestors: tuple[LuaNode, ...]
    ) -> Iterator[tuple[str, LuaNode]]:
        """Yield each module with its PyTorch name. A shared one is yielded once per name, as in PyTorch."""
        self.count_value()
        if len(ancestors) > MAX_DEPTH:
            raise UnreadableFileError(f"Modules nest over {MAX_DEPTH} deep. Save the weights alone from Lua.")
        yield name, module
        for label, child in _get_child_modules(module):
            if child is not module and child not in ancestors:
                child_name = join_key_path(name, label) if label else name
                yield from self._iter_named_modules(child, child_name, (*ancestors, module))


def iter_all_tensors(root: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor, except transient module fields and those that `_get_module_state` converts."""
    queue: list[tuple[str, Any, bool]] = [("", root, False)]
    seen = set()
    for path, value, in_module in queue:
        # In a module, longs are sizes and indices.
        if isinstance(value, torch.Tensor) and not (in_module and value.dtype == torch.int64):
            yield path, value
        elif isinstance(value, LuaNode) and value not in seen:
            seen.add(value)
            in_module |= _is_module(value)
            for key, item in [*_get_stateful_pairs(value, in_module), ("upvalues", value.upvalues)]:
                label = f"{key:g}" if isinstance(key, float) else key if isinstance(key, str) else "#"
                child_path = join_key_path(path, label)[-MAX_PATH_LENGTH:]
                queue += [(child_path, key, in_module), (child_path, item, in_module)]


def _get_stateful_pairs(node: LuaNode, in_module: bool) -> list[tuple[Any, Any]]:
    if node.kind in _WRAPPER_CLASSES:  # the other children are copies for other devices
        return [("modules", child) for _, child in _get_child_modules(node)]
    if not in_module:
        return node.pairs
    omitted = {*filter(_TRANSIENT_FIELD_PATTERN.fullmatch, node.get_fields())}
    omitted |= {"weight", "running_std"} if _is_module(node) else set()  # `_get_module_state` converts these
    return [(key, item) for key, item in node.pairs if not (isinstance(key, str) and key in omitted)]


def _is_module(value: Any) -> bool:
    if not isinstance(value, LuaNode) or value.kind is None:
        return False
    return bool(value.get_fields().keys() & {"modules", "weight", "output", "gradInput"})


def _iter_root_modules(root: Any) -> Iterator[LuaNode]:
    """The outermost modules among the values, not the keys, of the graph."""
    queue, seen = [root], set()
    for value in queue:
        if isinstance(value, LuaNode) and value not in seen:
            seen.add(value)
            if _is_module(value):
                yield value
            else:
                queue.extend(item for _, item in value.pairs)


def _get_array_values(value: Any) -> list[Any]:
    return value.get_array_values() if isinstance(value, LuaNode) else []


def _get_field(value: Any, name: str) -> Any:
    return value.get_fields().get(name) if isinstance(value, LuaNode) else None


def _get_child_modules(module: LuaNode) -> list[tuple[str, LuaNode]]:
    fields = module.get_fields()
    listed = _get_array_values(fields.get("modules"))
    if not listed:  # early nngraph models list nodes only
        nodes = _get_array_values(fields.get("forwardnodes"))
        graph = (_get_field(_get_field(node, "data"), "module") for node in nodes)
        listed = [child for child in graph if child is not None]
    if module.kind in _WRAPPER_CLASSES:
        return [("", child) for child in listed[:1] if _is_module(child)]
    children = [(str(index), child) for index, child in enumerate(listed) if _is_module(child)]
    listed_children = {child for _, child in children}
    named = [(name, child) for name, child in sorted(fields.items()) if _is_module(child)]
    return children + [(name, child) for name, child in named if child not in listed_children]


def _get_module_state(module: LuaNode) -> dict[str, torch.Tensor]:
    """Return a module's parameters and statistics, without its gradients and working buffers."""
    fields = module.get_fields()
    if module.kind == "nn.WeightNorm":
        inner = _get_child_modules(module)[0][1]
        return {"weight": _to_pytorch_layout(_compute_normalized_weight(fields), inner)}
    tensors = {name: item for name, item in fields.items() if isinstance(item, torch.Tensor) and item.numel()}
    if "running_std" in tensors:  # despite its name, the inverse deviation
        variance = tensors["running_std"].pow(-2) - fields.get("eps", 1e-5)
        tensors.setdefault("running_var", variance.clamp(min=0))
    # In a custom module, a tensor is a parameter if there is a gradient field for it.
    trained = [name for name in sorted(tensors) if f"grad{name[:1].upper()}{name[1:]}" in fields]
    names = tensors.keys() - {"input", "output"}
    state = {name: tensors[name] for name in (*_STATE_FIELDS, *trained) if name in names}
    if "weight" in state:
        state["weight"] = _to_pytorch_layout(state["weight"], module)
    return state


def _compute_normalized_weight(fields: dict[str, Any]) -> torch.Tensor:
    direction = torch.flatten(fields["v"], 1)
    norm = (direction.square().sum(1, keepdim=True) + fields.get("eps", 1e-16)).sqrt()
    weight: torch.Tensor = direction * torch.reshape(fields["g"], norm.shape) / norm
    shape = torch.as_tensor(fields.get("viewOut", fields["v"].shape)).tolist()
    return weight.reshape(shape).transpose(0, int(fields.get("outputDim", 1)) - 1)


def _to_pytorch_layout(weight: torch.Tensor, module: LuaNode) -> torch.Tensor:
    """Reshape the kernels that some convolutions store flattened to a matrix."""
    fields, kind = module.get_fields(), module.kind or ""
    if weight.ndim != 2 or "kW" not in fields:
        return weight
    if kind.endswith(".TemporalConvolution"):
        return weight.reshape(len(weight), int(fields["kW"]), -1).transpose(1, 2)
    if kind.endswith((".SpatialConvolutionMM", ".SpatialConvolution", ".VolumetricConvolution")):
        return weight.reshape(len(weight), -1, *(int(fields[k]) for k in ("kT", "kH", "kW") if k in fields))
    return weight
