"""The `TypeAdapter` interface, stored names, and attribute access that runs no user code."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

# The built-in types that Python 3.15 adds. Each tuple has that one type, and is empty on an older Python.
FROZENDICT: tuple[type[Any], ...] = (vars(builtins)["frozendict"],) if "frozendict" in vars(builtins) else ()
SENTINEL: tuple[type[Any], ...] = (vars(builtins)["sentinel"],) if "sentinel" in vars(builtins) else ()

# For each field that a class declares, the function that makes its default, or None if it has none.
type FieldDefaults = dict[str, Callable[[], Any] | None]
UNSET = object()  # the default of a field that an instance may lack
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class statement sets


class RecordComponents(NamedTuple):
    """A record decomposed one level deep. The containers are new, and their items are the record's."""

    data: Any
    attributes: dict[str, Any]  # the remaining state that is needed to rebuild the record


class TypeAdapter(ABC):
    """Decomposes and rebuilds the instances of one family of classes, such as dataclasses."""

    kind: str  # stored with the record; docs/format-values.md lists the kinds
    # An opaque record is built only from resolved values, and a restore does not traverse its target.
    # Any other record is a container, which can hold placeholders until the tensors are read.
    is_opaque = False

    @abstractmethod
    def supports_type(self, cls: type) -> bool:
        """Whether the class is of this family."""

    def decompose(self, value: Any) -> RecordComponents:
        """Return the components of `value`. By default, only its name is stored."""
        return RecordComponents(None, {})

    @abstractmethod
    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        """Return a new instance. `target`, the instance that it will replace or None, is not changed."""

    def update_container(self, target: Any, components: RecordComponents) -> Any:
        """Give `target` these components and return it, or return a new value if it is immutable."""
        return self.build(type(target), components, target)

    def update_opaque(self, target: Any, new: Any) -> Any:
        """Make the opaque `target` equal to `new` and return it, or return `new` if it is immutable."""
        return new

    def get_field_defaults(self, cls: Any) -> FieldDefaults | None:
        """The keys of the data, if the class declares them."""
        return None

    def get_field_types(self, cls: Any) -> Iterable[Any]:
        """The types of the fields, if the class's library has resolved more than its annotations show."""
        return ()

    def allows_extra_fields(self, cls: Any) -> bool:
        return False

    def get_named_object(self, value: Any) -> Any:
        """Return the class or function whose name is stored with the record."""
        return type(value)

    def get_rejection_reason(self, value: Any) -> tuple[str, str] | None:
        """Return a description of `value` and advice, if it could not be restored."""
        return None


def get_stored_name(obj: Any) -> str:
    """The stored name of a class, function or sentinel, as "module:qualified.name"."""
    is_sentinel = type(obj) in SENTINEL
    named = obj if is_sentinel or isinstance(getattr(obj, "__qualname__", None), str) else type(obj)
    module = getattr(named, "__module__", None) or ""
    # A process that multiprocessing has spawned knows the script under another name.
    module = "__main__" if module == "__mp_main__" else module
    name = f"{module}:{named.__name__ if is_sentinel else named.__qualname__}"
    # A lambda or a callable object can only be a defaultdict's factory. Each needs a distinct name.
    if type(obj) is FunctionType and name.endswith("<lambda>"):
        return f"{name[:-1]} at line {obj.__code__.co_firstlineno}>"
    return name if named is obj else f"{name}()"


def is_anonymous(name: str) -> bool:
    """Whether the stored name is that of a lambda or of a callable object, which cannot be registered."""
    return name.endswith((">", "()"))


def is_pure_python(cls: type, base: type = object) -> bool:
    """Whether all that an instance holds beyond `base` is in its attributes."""
    added = (parent for parent in cls.__mro__ if parent not in base.__mro__)
    return not any(
        parent.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(parent).get("__new__"), BuiltinFunctionType)
        for parent in added
    )


def hashes_by_value(cls: Any) -> bool:
    """Such an instance may be a key or a shared constant, so it must not change."""
    return cls.__hash__ not in (None, object.__hash__)


def get_instance_dict(value: Any) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found


def get_attributes(value: Any, base: type = object) -> dict[str, Any]:
    """Return the instance's own attributes, without the values of cached properties."""
    cls = type(value)
    found = {
        name: item
        for name, item in (get_instance_dict(value) or {}).items()
        if name != "__orig_class__" and not isinstance(getattr(cls, name, None), cached_property)
    }
    for name, slot in _iter_slots(cls, base):
        with suppress(AttributeError):  # the slot is empty
            found[name] = slot.__get__(value)
    return found


def set_attributes(value: Any, attributes: dict[str, Any], base: type = object) -> None:
    """Give an instance these attributes and no others. No `__setattr__` or property runs."""
    remaining = dict(attributes)
    for name, slot in _iter_slots(type(value), base):
        if name in remaining:
            slot.__set__(value, remaining.pop(name))
        else:
            with suppress(AttributeError):  # the slot is empty already
                slot.__delete__(value)
    if (instance_dict := get_instance_dict(value)) is not None:
        instance_dict.clear()
        instance_dict.update(remaining)
    elif remaining:
        raise ValueError(f"it has no room for the attribute {next(iter(remaining))!r}")


def _iter_slots(cls: type, base: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    for parent in cls.__mro__:
        if "__slots__" in vars(parent) and parent not in base.__mro__:
            yield from ((n, slot) for n, slot in vars(parent).items() if type(slot) is MemberDescriptorType)
