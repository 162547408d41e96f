"""The classes and functions that a restore may use. A checkpoint's names only choose among them."""

import logging
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from cloudckpt._device.subclasses import flatten_subclass, is_composite
from cloudckpt._format.nodes import get_short_name
from cloudckpt._state.markers import PerRank
from cloudckpt._state.restore.type_hints import find_references
from cloudckpt._state.values.adapters.base import SENTINEL, get_instance_dict, get_stored_name, is_anonymous
from cloudckpt._state.values.adapters.registry import get_type_adapter, registered_by_name
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.traversal import KEYED_TYPES, iter_branches

_log = logging.getLogger("cloudckpt")
_LIBRARY_MODULES = ("torch.", "pydantic.", "builtins")  # modules whose annotations and names reveal nothing
_PLAIN_TENSOR_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])
_HASH_TABLE_TYPES = frozenset([dict, OrderedDict, set])
_MAX_SEARCH_VALUES = 100_000  # every launch pays for this search, so it is cut short in a larger state


class _ClassDeclarations(NamedTuple):
    """A search queue entry for the annotations and defaults of a class."""

    cls: type


class TypeResolver:
    """Resolves stored names to registered classes and to those reachable from the targets.

    The targets are searched lazily, only as far as a name requires.
    """

    def __init__(self) -> None:
        self._by_short_name: dict[str, dict[int, Any]] = defaultdict(dict)
        self._pending: deque[Any] = deque()
        self._seen: dict[int, object] = {}
        self._searched: set[object] = set()  # classes, and the names of modules
        for obj in registered_by_name.values():
            self._add_candidate(obj)

    @classmethod
    def for_restore(cls, target: Any) -> "TypeResolver":
        """A restore also knows the records of torch, and those of OmegaConf if the script has loaded it."""
        resolver = cls()
        resolver.add_search_root([target, partial, type(torch.__version__)])
        resolver._add_module_records("torch.return_types")
        resolver._add_module_records("omegaconf")
        return resolver

    def add_search_root(self, target: Any) -> None:
        self._pending.append(target)

    def resolve_name(self, name: str, may_have_moved: bool = True) -> Any:
        """The class or function of that name, or else the only one that has its short name, or else None."""
        if type(found := _find_loaded(name)) in SENTINEL:  # it has no code, so it need not be revealed
            return found
        candidates = self._by_short_name[get_short_name(name)].values()
        while True:
            exact = [obj for obj in candidates if get_stored_name(obj) == name]
            if exact and _is_class(exact[0]):
                return exact[0]
            if not self._pending:
                break
            self._search_pending(100)
        if exact or not may_have_moved:
            return exact[0] if len(exact) == 1 else None  # closures share their name
        moved = [obj for obj in candidates if not is_still_defined(name, obj)]
        return moved[0] if len(moved) == 1 else None

    def _search_pending(self, max_values: int) -> None:
        """Inspect up to `max_values` queued values."""
        while self._pending and max_values > 0:
            max_values -= 1
            try:
                self._inspect_value(self._pending.popleft())
            except Exception:  # an object's attributes can be anything, and none of them is needed
                _log.debug("Could not search a target for classes.", exc_info=True)

    def collect_names(self) -> set[str]:
        """In a huge state this may miss a name. A false warning does less harm than a failed relaunch."""
        self._search_pending(_MAX_SEARCH_VALUES)
        return {get_stored_name(obj) for group in self._by_short_name.values() for obj in group.values()}

    def _inspect_value(self, value: Any) -> None:
        if type(value) is _ClassDeclarations:
            self._inspect_class(value.cls)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, defaultdict) and value.default_factory is not None:
            self._add_candidate(value.default_factory)
        if adapter := get_type_adapter(type(value)):
            self._add_candidate(adapter.get_named_object(value))
            if adapter.is_opaque and adapter.kind != "custom":
                self._pending.append(adapter.decompose(value).data)
        elif is_composite(value):
            self._add_candidate(type(value))
            self._pending.append(flatten_subclass(value))
        elif isinstance(value, PerRank):
            self._pending.append(value.value)
        elif hasattr(type(value), "state_dict"):
            # Calling `state_dict` may start workers, and the attributes reveal the same classes.
            self._pending += [_ClassDeclarations(type(value)), get_instance_dict(value)]
            for cls in type(value).__mro__:  # its state may come to hold any record that its code can name
                if not cls.__module__.startswith(_LIBRARY_MODULES):
                    self._add_module_records(cls.__module__)
        if isinstance(value, KEYED_TYPES):
            self._pending += [key for _, key in iter_branches(list(value))]
        self._pending += [child for _, child in iter_branches(value) if not _can_skip_search(child)]

    def _add_candidate(self, obj: Any) -> None:
        self._by_short_name[get_short_name(get_stored_name(obj))][id(obj)] = obj
        if _is_class(obj) and obj not in self._searched:
            self._pending.append(_ClassDeclarations(obj))

    def _add_module_records(self, module: str) -> None:
        if module in self._searched or not sys.modules.get(module):
            return
        self._searched.add(module)
        for obj in list(vars(sys.modules[module]).values()):
            if not _is_class(obj) or obj.__module__ == "typing":  # hashing a deprecated one would warn
                continue
            # Building a record runs none of its code, but dropping one would run `__del__`.
            if get_type_adapter(obj) and not hasattr(obj, "__del__"):
                self._add_candidate(obj)

    def _inspect_class(self, cls: type) -> None:
        if cls in self._searched:
            return
        self._searched.add(cls)
        adapter = get_type_adapter(cls)
        fields = (adapter and adapter.get_field_defaults(cls)) or ()
        self._pending += [getattr(cls, name, None) for name in fields]  # their defaults
        field_types = adapter.get_field_types(cls) if adapter else ()
        for parent in cls.__mro__:
            if not str(parent.__module__).startswith(_LIBRARY_MODULES):
                for found in find_references(parent, field_types if parent is cls else ()):
                    if not _is_class(found):
                        self._pending.append(found)
                    elif get_type_adapter(found):  # a TypedDict has the adapter of dict subclasses
                        self._add_candidate(found)


class RestorabilityCheck:
    """Warns at save time about a class or factory that the next launch could not resolve."""

    def __init__(self) -> None:
        self._resolvable_names: set[str] | None = None  # None until the first restore

    def record_initial_state(self, state: Mapping[Any, Any]) -> None:
        """Call before each restore. At the first, the state is as a relaunch will build it."""
        if self._resolvable_names is None:
            self._resolvable_names = TypeResolver.for_restore(dict(state)).collect_names()

    def warn_if_unresolvable(self, records: Mapping[str, KeyPath]) -> None:
        if self._resolvable_names is None or records.keys() <= self._resolvable_names:
            return
        self._resolvable_names |= TypeResolver().collect_names()  # what was registered since
        for name in [name for name in records if name not in self._resolvable_names]:
            self._resolvable_names.add(name)
            if type(_find_loaded(name)) in SENTINEL:
                continue
            description = get_short_name(name)
            advice = f"call cloudckpt.register({description}) before restoring"
            if is_anonymous(name):
                description = f"defaultdict of {description}"
                advice = "create it before restoring, or use a factory such as int or list"
            _log.warning(
                "%s holds a %s, which the state did not show at the start. So that a relaunch can rebuild "
                "it, %s.",
                *(format_key_path(records[name]), description, advice),
            )


def _can_skip_search(value: Any) -> bool:
    """Most of a model is plain tensors and empty tables of hooks, and each restore waits for this search."""
    kind = type(value)
    return kind in _PLAIN_TENSOR_TYPES or (kind in _HASH_TABLE_TYPES and not value)


def _is_class(obj: Any) -> bool:
    return issubclass(type(obj), type)


def is_still_defined(name: str, successor: Any) -> bool:
    """Whether something other than `successor` still has this stored name. If so, it has not just moved."""
    found = _find_loaded(name)
    return found is not None and found is not successor


def _find_loaded(name: str) -> Any:
    """What has this stored name in a module that is already imported, or None. No code runs."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = (get_instance_dict(found) or {}).get(attribute)  # `getattr` would run a lazy module
    return found
