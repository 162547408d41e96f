"""The list of handlers, and lookups in it by class and by tag."""

import argparse
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

from cloudckpt._format.nodes import Node, get_parser
from cloudckpt._state.handlers import binary, container, module, objects, optimizer, scalar, tensor
from cloudckpt._state.handlers.base import Handler, InPlaceHandler
from cloudckpt._state.values.adapters.base import FROZENDICT
from cloudckpt._state.values.numpy_data import NUMBER_DESCRIPTIONS
from cloudckpt._state.values.traversal import LEAF_TYPES, PLAIN_CONTAINER_TYPES

# The first handler that accepts a value is used.
HANDLERS: tuple[Handler, ...] = (
    *scalar.SCALAR_HANDLERS,
    *scalar.STDLIB_HANDLERS,
    container.SequenceHandler("", list),
    container.SequenceHandler("tuple", tuple),
    container.DequeHandler("deque", deque),
    container.SetHandler("set", set),
    container.SetHandler("frozenset", frozenset),
    container.MappingHandler("dict", dict),
    container.FrozenDictHandler("frozendict", *FROZENDICT),
    container.StateDictHandler("state_dict", OrderedDict),
    container.MappingHandler("ordered_dict", OrderedDict),
    container.MappingHandler("counter", Counter),
    container.DefaultDictHandler("default_dict", defaultdict),
    container.NamespaceHandler("namespace", argparse.Namespace),
    container.NamespaceHandler("simple_namespace", SimpleNamespace),
    binary.NumpyScalarHandler(),
    binary.NumpyDtypeHandler(),
    binary.NdarrayHandler(),
    tensor.ParameterHandler(),
    *tensor.DATA_HANDLERS,
    binary.BytesHandler(),
    binary.BlobHandler("blob", bytes),
    binary.BlobHandler("bytearray", bytearray),
    binary.FolderHandler(),
    objects.PerRankHandler(),
    optimizer.JoinedHandler(),
    optimizer.OptimizerHandler(),
    module.ModuleHandler(),
    objects.ObjectHandler(),
    objects.RecordHandler(),
)

# The values of these classes have no children and are always accepted, so the encoder takes a fast path.
SCALAR_HANDLERS_BY_TYPE: dict[type, Handler] = {
    **{cls: handler for handler in scalar.SCALAR_HANDLERS for cls in handler.types},
    **dict.fromkeys(NUMBER_DESCRIPTIONS, binary.NumpyScalarHandler()),
}
SCALAR_TYPES = LEAF_TYPES.union(SCALAR_HANDLERS_BY_TYPE)
LISTED_TYPES = frozenset(cls for handler in HANDLERS for cls in handler.types)


@lru_cache(maxsize=256)  # bounded, since some libraries make a class for each module
def get_candidate_handlers(cls: type) -> tuple[Handler, ...]:
    """Return the handlers that may encode an instance of `cls`, in the order to try them."""
    listed = tuple(handler for handler in HANDLERS if cls in handler.types)
    return listed or tuple(handler for handler in HANDLERS if issubclass(cls, handler.base_types))


@cache
def get_tag_decoder(tag: str) -> tuple[Callable[..., Node], Callable[..., Any]]:
    """Return the function that parses the nodes of `tag`, and the `decode` method of their handler."""
    for handler in HANDLERS:
        if tag and handler.tag == tag:
            return get_parser(tag), handler.decode
    raise ValueError(f"bad tag {tag!r}")


def find_in_place_handler(value: Any) -> InPlaceHandler | None:
    """Return the handler that restores `value` in place, if there is one."""
    cls: type = type(value)
    for handler in _get_in_place_candidates(cls):
        if handler.is_target(value):
            return handler
    return None


@lru_cache(maxsize=256)
def _get_in_place_candidates(cls: type) -> tuple[InPlaceHandler, ...]:
    is_plain = cls in SCALAR_TYPES or cls in PLAIN_CONTAINER_TYPES
    return () if is_plain else tuple(handler for handler in HANDLERS if isinstance(handler, InPlaceHandler))
