"""Tensors of every layout and class, and parameters. A tensor is restored in place wherever possible."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cloudckpt._device import sparse, subclasses
from cloudckpt._device.memory import (
    DTYPE_NAMES,
    DTYPES,
    copy_or_replace,
    is_plain_tensor,
    resolve_signs,
    view_as_integers,
)
from cloudckpt._errors import MismatchError, UnsupportedValueError
from cloudckpt._format.nodes import (
    ParameterNode,
    RawNode,
    SparseNode,
    SubclassNode,
    TensorNode,
    make_body_error,
)
from cloudckpt._state.handlers.base import (
    DecodeContext,
    EncodeContext,
    Handler,
    InPlaceHandler,
    MatchContext,
    Setter,
)
from cloudckpt._state.markers import PerRank
from cloudckpt._state.optimizers import get_parameters
from cloudckpt._state.restore import imported
from cloudckpt._state.restore.mismatches import META_DEVICE_MESSAGE, find_tensor_mismatch, get_castable_dtype
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.adapters.base import get_stored_name
from cloudckpt._state.values.adapters.registry import registered_by_name
from cloudckpt._state.values.key_path import KeyPath, format_key_path, make_unsupported_error
from cloudckpt._state.values.placeholders import (
    TENSOR_TAGS,
    Placeholder,
    SavedObject,
    SavedSubclass,
    is_saved_tensor,
    make_constant_placeholder,
    unwrap_object,
)
from cloudckpt._state.values.traversal import (
    contains_match,
    contains_object,
    find_placeholders,
    get_children,
    resolve_placeholders,
)

_PLAIN_TENSOR_HINT = "Save plain tensors that hold its data, such as dequantize()"


class TensorHandler(InPlaceHandler):
    """A dense tensor or a DTensor, as the name of its data. It matches tensors of every layout and class."""

    tag = "tensor"
    types = base_types = (torch.Tensor,)

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return value.layout is torch.strided or not _is_sparse(value)

    def encode(self, value: torch.Tensor, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: encoder.collector.add_tensor(value, path)}

    def decode(self, node: TensorNode, decoder: DecodeContext) -> Any:
        return decoder.create_placeholder(self, (node.name,), _identity, may_be_tied=True)

    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        if matcher.is_imported and imported.can_represent(target, saved):
            matcher.plan.add_load_action(path, saved, partial(imported.assign_number, target))
        else:
            saved = saved if type(saved) is Placeholder else unwrap_object(saved)
            if type(target) is torch.nn.Parameter and is_reshaped(matcher.plan, target, saved, path):
                matcher.plan.resizable_tensor_ids.add(id(target))  # before its optimizer is matched
            matcher.defer_match(_match_tensor, matcher, target, saved, path, assign)

    def match_in_object(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath) -> Any:
        """The object that owns `target` validates the saved value."""
        if type(saved) is SavedObject:
            return NotImplemented
        plan, destinations = matcher.plan, matcher.plan.destinations
        may_cast = not plan.strict and get_castable_dtype(destinations.stored_tensors, saved, target)
        is_cast = may_cast and check_compatible(plan, target, saved, path)
        is_validated = is_cast or (subclasses.is_composite(target) and not find_mismatch(plan, target, saved))
        if is_validated and destinations.can_bind(target) and restore_in_place(matcher, target, saved, path):
            return make_constant_placeholder(target)
        if not destinations.bind_if_compatible(saved, target):
            destinations.request_allocations(saved, target)
        return _cast_floating_tensors(saved, target.dtype) if is_cast else saved


class SparseHandler(Handler):
    """A sparse tensor, as its layout, its shape and its dense components."""

    tag = "sparse"
    types = base_types = (torch.Tensor,)
    needs_target = True

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return _is_sparse(value)

    def encode(self, value: torch.Tensor, encoder: EncodeContext, path: KeyPath) -> RawNode:
        layout, shape = sparse.get_layout_name(value), list(value.shape)
        components, is_coalesced = sparse.get_components(value), value.is_sparse and value.is_coalesced()
        nodes = [TENSOR_HANDLER.encode(item, encoder, (*path, n)) for n, item in enumerate(components)]
        try:
            sparse.build_tensor(layout, shape, is_coalesced, components)  # reject now what a restore would
        except RuntimeError as error:
            description = f"a sparse tensor with invalid indices ({error})"
            advice = "Sort them, or rebuild it with to_dense().to_sparse()"
            raise make_unsupported_error(path, description, advice) from None
        return {self.tag: [layout, shape, is_coalesced, nodes]}

    def decode(self, node: SparseNode, decoder: DecodeContext) -> Any:
        if len(node.components) != len(sparse.COMPONENT_NAMES[node.layout]):
            raise make_body_error(self.tag)

        def build(*components: torch.Tensor) -> torch.Tensor:
            tensor = sparse.build_tensor(node.layout, node.shape, node.is_coalesced, components)
            return tensor.to(components[-1].device)

        names = tuple(component[TENSOR_HANDLER.tag] for component in node.components)
        placeholder = decoder.create_placeholder(self, names, build, may_be_tied=True)
        return replace(placeholder, shape=tuple(node.shape), layout=node.layout)


class TensorSubclassHandler(Handler):
    """A subclass with `__tensor_flatten__`, such as torchao's, as the components and context it returns."""

    tag, base_types = "tensor_subclass", (torch.Tensor,)
    needs_target = True

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return subclasses.is_composite(value)

    def encode(self, value: torch.Tensor, encoder: EncodeContext, path: KeyPath) -> RawNode:
        components, context = _flatten_and_validate(value, path)
        _reject_unresolvable_class(value, encoder.state, path)
        name, dtype = get_stored_name(type(value)), DTYPE_NAMES[value.dtype]
        children = encoder.encode_pairs(components.items(), path), _encode_context(context, encoder, path)
        return {self.tag: [name, dtype, list(value.shape), list(value.stride()), *children]}

    def decode(self, node: SubclassNode, decoder: DecodeContext) -> Any:
        components, context = decoder.decode_pairs(node.components), decoder.decode(node.context)
        is_valid = all(type(key) is str and is_saved_tensor(item) for key, item in components.items())
        if not components or not is_valid:
            raise make_body_error(self.tag)
        dtype, shape, strides = DTYPES[node.dtype], tuple(node.shape), tuple(node.strides)
        saved = SavedSubclass(node.class_name, components, context, node.context)
        decoder.subclasses.append(saved)
        names = tuple(name for child in find_placeholders([components, context]) for name in child.names)

        def build(*tensors: torch.Tensor) -> Any:
            get_tensor = dict(zip(names, tensors, strict=True)).__getitem__
            inner_tensors = resolve_placeholders(dict(components), get_tensor)
            context = resolve_placeholders(saved.context, get_tensor)
            if saved.cls is None:
                outer = {"class": saved.name.replace(":", "."), "dtype": dtype, "shape": shape}
                return {**outer, "tensors": inner_tensors, "context": context}
            try:
                return saved.cls.__tensor_unflatten__(inner_tensors, context, shape, strides)
            except Exception as error:
                raise MismatchError(
                    f"The class {saved.name} cannot rebuild a saved tensor: {error!r}. Use the version of it "
                    "that saved the checkpoint, or leave the tensor out with only=."
                ) from error

        placeholder = decoder.create_placeholder(self, names, build, may_be_tied=True)
        return replace(placeholder, shape=shape, dtype=dtype, subclass=saved)


TENSOR_HANDLER = TensorHandler()
DATA_HANDLERS = TensorSubclassHandler(), TENSOR_HANDLER, SparseHandler()


class ParameterHandler(Handler):
    """An `nn.Parameter`, as its tensor's node and its `requires_grad`."""

    tag, base_types = "parameter", (torch.Tensor,)

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def encode(self, value: torch.Tensor, encoder: EncodeContext, path: KeyPath) -> RawNode:
        encoder.collector.parameters.record_tensors([value])
        handler = next(handler for handler in DATA_HANDLERS if handler.can_encode(value, encoder))
        return {self.tag: [handler.encode(value, encoder, path), value.requires_grad]}

    def decode(self, node: ParameterNode, decoder: DecodeContext) -> Any:
        if type(node.data) is not dict or next(iter(node.data)) not in TENSOR_TAGS:
            raise make_body_error(self.tag)
        data, requires_grad = decoder.decode(node.data), node.requires_grad

        def build(*tensors: torch.Tensor) -> Any:
            key = self.tag, data.names, data.shape, requires_grad
            if key not in decoder.shared_values:  # tied parameters must stay one object
                tensor = data.build(*tensors)
                # A target parameter that was restored in place is kept, since an optimizer may reference it.
                # An unresolved subclass is a dict of plain data.
                is_final = isinstance(tensor, torch.nn.Parameter | dict)
                decoder.shared_values[key] = tensor if is_final else torch.nn.Parameter(tensor, requires_grad)
            return decoder.shared_values[key]

        return replace(data, build=build)


def _encode_context(context: Any, encoder: EncodeContext, path: KeyPath) -> Any:
    encoder.code_reference_depth += 1  # a context may name classes and functions
    records = encoder.record_paths.copy()
    node = encoder.encode(context, (*path, "context"))
    encoder.record_paths = records  # a restore finds the classes of a context in its own way
    encoder.code_reference_depth -= 1
    return _strip_device_indices(node)


def _strip_device_indices(node: Any) -> Any:
    """Ranks that hold the same tensor on different GPUs must store the same node."""
    if type(node) is list:
        return [_strip_device_indices(item) for item in node]
    if type(node) is not dict:
        return node
    ((tag, body),) = node.items()
    return {tag: body.partition(":")[0] if tag == "device" else _strip_device_indices(body)}


def _flatten_and_validate(value: Any, path: KeyPath) -> tuple[dict[str, Any], Any]:
    """Return its components and its context. Reject now what a restore could not rebuild."""
    description = f"a {type(value).__name__}"
    try:
        components, context = subclasses.flatten_subclass(value)
        with torch.no_grad():
            value.__tensor_unflatten__(dict(components), context, value.shape, value.stride())
    except Exception as error:
        description += f" that cannot be taken apart and put together again ({error!r})"
        raise make_unsupported_error(path, description, _PLAIN_TENSOR_HINT) from error
    if not components or not all(isinstance(tensor, torch.Tensor) for tensor in components.values()):
        description += " whose __tensor_flatten__ must name only tensors"
        raise make_unsupported_error(path, description, _PLAIN_TENSOR_HINT)
    if contains_match(context, get_state_accessor):
        raise make_unsupported_error(path, f"{description} with an object in its context", _PLAIN_TENSOR_HINT)
    if value.dtype not in DTYPE_NAMES:
        raise make_unsupported_error(path, f"{description} of {value.dtype}", _PLAIN_TENSOR_HINT)
    return components, context


def _reject_unresolvable_class(value: torch.Tensor, state: Any, path: KeyPath) -> None:
    """A new optimizer has no state, so a restore could not find this class in any target."""
    cls, owner = type(value), state
    for key in path:
        if isinstance(owner, torch.optim.Optimizer):
            break
        owner = (owner if isinstance(owner, Mapping) else dict(get_children(owner))).get(key)
        while isinstance(owner, PerRank):
            owner = owner.value
    if not isinstance(owner, torch.optim.Optimizer) or registered_by_name.get(get_stored_name(cls)):
        return
    parameter_classes = map(subclasses.collect_tensor_classes, get_parameters(owner))
    if cls not in subclasses.list_safe_globals() and not any(cls in classes for classes in parameter_classes):
        description = f"a {cls.__name__}, which a restore into a new optimizer could not rebuild"
        advice = f"Call cloudckpt.register({cls.__name__}) at the start of the script"
        raise make_unsupported_error(path, description, advice)


def _is_sparse(tensor: torch.Tensor) -> bool:
    return sparse.get_layout_name(tensor) in sparse.COMPONENT_NAMES


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def find_mismatch(plan: RestorePlan, target: torch.Tensor, saved: Any) -> str | None:
    """Return why `saved` cannot be restored into `target` bit for bit, or None if it can."""
    if type(saved) is Placeholder and saved.tag == "tensor" and is_plain_tensor(target):
        stored = plan.destinations.stored_tensors[saved.names[0]]
        if target.shape == stored.shape and target.dtype is DTYPES[stored.dtype] and not target.is_meta:
            return None  # the most frequent case
    layout = sparse.get_layout_name(target)
    if not is_saved_tensor(saved) or saved.layout != layout:
        return f"is a tensor of layout {layout} here and something else in the checkpoint"
    if target.is_meta:
        return META_DEVICE_MESSAGE
    return find_tensor_mismatch(plan.destinations.stored_tensors, saved, target)


def check_compatible(plan: RestorePlan, target: torch.Tensor, saved: Any, path: KeyPath) -> bool:
    """Whether `saved` matches `target`, with a cast unless the restore is strict. If not, add a mismatch."""
    mismatch = find_mismatch(plan, target, saved)
    if mismatch and (dtype := get_castable_dtype(plan.destinations.stored_tensors, saved, target)):
        mismatch = plan.request_cast(path, mismatch, dtype, target.dtype)
    if mismatch:
        plan.add_mismatch(path, mismatch)
    return not mismatch


def restore_in_place(matcher: MatchContext, target: torch.Tensor, saved: Placeholder, path: KeyPath) -> bool:
    """Bind a compatible `target`. Return False if its memory is the destination of different values."""
    if not matcher.plan.destinations.bind_placeholder(saved, target):
        return False
    if saved.subclass:
        _match_contexts(matcher, target, saved, path)
    return True


def _match_contexts(matcher: MatchContext, target: torch.Tensor, saved: Placeholder, path: KeyPath) -> None:
    """A subclass also has a context, which is replaced if the checkpoint's differs."""
    if saved.subclass is None:
        return
    components, context = subclasses.flatten_subclass(target)
    for name, component in saved.subclass.components.items():
        _match_contexts(matcher, components[name], component, path)
    try:
        is_same = _encode_context(context, matcher.create_encoder(), ()) == saved.subclass.context_node
    except UnsupportedValueError:
        is_same = False
    if not is_same:
        matcher.plan.replaced_contexts.append(f"{format_key_path(path)}, a {type(target).__name__}")
        matcher.plan.add_load_action(path, saved, partial(subclasses.copy_context, target))


def _is_replaced(plan: RestorePlan, target: torch.Tensor, saved: Any, path: KeyPath) -> bool:
    """Whether training has replaced `target` with `saved`, which has another shape, dtype or type."""
    if not plan.is_changed_by_training(path[0]):
        return False
    return type(target) is torch.Tensor and not target.is_meta and not contains_object(saved)


def is_reshaped(plan: RestorePlan, target: torch.Tensor, saved: Any, path: KeyPath) -> bool:
    """Whether training has given the dense `target` another shape."""
    is_dense = type(saved) is Placeholder and saved.tag == "tensor" and is_plain_tensor(target)
    if not is_dense or plan.destinations.stored_tensors[saved.names[0]].shape == target.shape:
        return False
    return not target.is_meta and plan.is_changed_by_training(path[0])


def _replace_data(parameter: torch.Tensor, value: torch.Tensor) -> None:
    parameter.data, parameter.grad = value.data, None


def _assign_if_different(view: torch.Tensor, assign: Setter, value: torch.Tensor) -> None:
    """The base of `view` is restored already. If they still agree, the state keeps the view."""
    if not torch.equal(view_as_integers(resolve_signs(view.detach())), view_as_integers(value.detach())):
        assign(value)


def _match_tensor(matcher: MatchContext, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
    """Match a tensor that belongs to no module or object."""
    plan = matcher.plan
    if find_mismatch(plan, target, saved):
        is_parameter = isinstance(target, torch.nn.Parameter)
        if (is_reshaped if is_parameter else _is_replaced)(plan, target, saved, path):
            plan.destinations.request_allocations(saved, target)
            # An optimizer may reference a parameter, so that keeps its identity.
            plan.add_load_action(path, saved, partial(_replace_data, target) if is_parameter else assign)
            return
        if not check_compatible(plan, target, saved, path):
            return
    if id(target) in plan.views:
        plan.destinations.request_allocations(saved, target)
        saved = _cast_floating_tensors(saved, target.dtype)
        plan.add_load_action(path, saved, partial(_assign_if_different, target, assign))
        return
    can_bind = plan.destinations.can_bind(target)
    if not (can_bind and restore_in_place(matcher, target, saved, path)):
        plan.destinations.request_allocations(saved, target)
        # A bindable tensor that was not bound shares its memory with one that gets other values.
        # It is replaced, since copying into it would overwrite those.
        apply = assign if can_bind else lambda value: assign(copy_or_replace(target, value))
        plan.add_load_action(path, _cast_floating_tensors(saved, target.dtype), apply)


def make_copy_placeholder(target: torch.Tensor, saved: Placeholder) -> Placeholder:
    """For a compatible `target` that cannot be bound: copy the saved value into it, if possible."""
    if not is_plain_tensor(target):
        return saved
    return replace(
        saved, build=lambda *tensors: copy_or_replace(target, saved.build(*tensors).to(target.dtype))
    )


def _cast_floating_tensors(saved: Placeholder, dtype: torch.dtype) -> Placeholder:
    def build(*tensors: torch.Tensor) -> Any:
        # Of a sparse tensor's components, only the values are floating.
        return saved.build(*(item.to(dtype) if item.is_floating_point() else item for item in tensors))

    return replace(saved, build=build) if saved.tag in ("tensor", "sparse") else saved
