"""Look up the type adapter of a class, among the built-in and the registered ones."""

import argparse
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from cloudckpt._state.values.adapters import libraries, stdlib
from cloudckpt._state.values.adapters.base import FROZENDICT, TypeAdapter, get_stored_name

ATTRIBUTES_ADAPTER = stdlib.AttributesAdapter()

# The first adapter that supports a class is used.
_ADAPTERS: tuple[TypeAdapter, ...] = (
    stdlib.CodeAdapter(),
    stdlib.EnumAdapter(),
    stdlib.PartialAdapter(),
    libraries.SecretAdapter(),
    libraries.UrlAdapter(),
    libraries.PydanticAdapter(),
    libraries.OmegaConfAdapter(),
    stdlib.NamedTupleAdapter(),
    stdlib.StructSequenceAdapter(),
    *stdlib.SUBCLASS_ADAPTERS,
    stdlib.DataclassAdapter(),
    ATTRIBUTES_ADAPTER,
)
# These have their own handlers. Only their subclasses are records.
BUILT_IN_TYPES: frozenset[type] = frozenset(
    [
        *(bool, int, float, complex, str, bytes, Decimal, Fraction, list, tuple, set, frozenset, deque),
        *(dict, OrderedDict, defaultdict, Counter, argparse.Namespace, SimpleNamespace),
        *FROZENDICT,
    ]
)
# The factories of a defaultdict, by stored name. A Python without frozendict uses dict instead.
BUILT_IN_FACTORIES = {"builtins:frozendict": dict} | {get_stored_name(cls): cls for cls in BUILT_IN_TYPES}

registered_by_name: dict[str, Any] = {}  # classes and functions, by their stored names
_registered_adapters: dict[type, TypeAdapter] = {}


@lru_cache(maxsize=1024)  # bounded, since some libraries make a class for each module
def _find_type_adapter(cls: type) -> TypeAdapter | None:
    """Return the adapter for instances of `cls`, or None if they are not records."""
    if is_non_record_type(cls):
        return None
    built_in = (adapter for adapter in _ADAPTERS if adapter.supports_type(cls))
    return _registered_adapters.get(cls) or next(built_in, None)


get_type_adapter: Callable[[type], TypeAdapter | None] = _find_type_adapter  # the cache hides the signature


def is_non_record_type(cls: type) -> bool:
    is_object = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    is_tensor = any(get_stored_name(parent) == "torch:Tensor" for parent in cls.__mro__)
    is_internal = str(cls.__module__).startswith(("cloudckpt._state.", "cloudckpt._device."))
    return cls in BUILT_IN_TYPES or is_object or is_tensor or is_internal


def add_registration(obj: Any, adapter: TypeAdapter | None) -> None:
    """Make a class or function resolvable by its stored name, and store its instances with `adapter`."""
    if adapter:
        _registered_adapters[obj] = adapter
    registered_by_name[get_stored_name(obj)] = obj
    _find_type_adapter.cache_clear()
