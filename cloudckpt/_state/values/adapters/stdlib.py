"""Type adapters for dataclasses, named tuples, enums, code, built-in types' subclasses and `register`."""

import argparse
import dataclasses
import enum
import operator
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from cloudckpt._state.values.adapters.base import (
    FROZENDICT,
    SENTINEL,
    UNSET,
    FieldDefaults,
    RecordComponents,
    TypeAdapter,
    get_attributes,
    get_instance_dict,
    hashes_by_value,
    is_pure_python,
    set_attributes,
)


def make_constant_factory(value: Any) -> Callable[[], Any]:
    return lambda: value


class AttributesAdapter(TypeAdapter):
    """A class whose instances are nothing but their attributes."""

    kind = "fields"

    def supports_type(self, cls: type) -> bool:
        bases = argparse.Namespace, SimpleNamespace, ChainMap, UserDict, UserList
        return any(issubclass(cls, base) and is_pure_python(cls, base) for base in bases)

    def decompose(self, value: Any) -> RecordComponents:
        attributes = get_attributes(value)
        if (fields := self.get_field_defaults(type(value))) is None:
            return RecordComponents(attributes, {})
        data = {name: attributes.pop(name) for name in fields if name in attributes}
        return RecordComponents(data, attributes)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
        value = base.__new__(cls)
        set_attributes(value, components.data | components.attributes)
        return value

    def update_container(self, target: Any, components: RecordComponents) -> Any:
        if self.is_frozen(type(target)):
            return super().update_container(target, components)
        set_attributes(target, components.data | components.attributes)
        return target

    def is_frozen(self, cls: Any) -> bool:
        return hashes_by_value(cls)


class CustomAdapter(TypeAdapter):
    """Converts one class with the `to_plain` and `from_plain` that were passed to `register`."""

    kind = "custom"
    is_opaque = True

    def __init__(self, cls: type, to_plain: Callable[[Any], Any], from_plain: Callable[[Any], Any]) -> None:
        self._cls, self._to_plain, self._from_plain = cls, to_plain, from_plain

    def supports_type(self, cls: type) -> bool:
        return cls is self._cls

    def decompose(self, value: Any) -> RecordComponents:
        return RecordComponents(self._to_plain(value), {})

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return self._from_plain(components.data)

    def update_opaque(self, target: Any, new: Any) -> Any:
        """Copy the attributes of `new` into `target` if that is safe, since the script references it."""
        cls = self._cls
        if hashes_by_value(cls) or not is_pure_python(cls) or hasattr(cls, "__del__"):
            return new
        if self._from_plain(self._to_plain(new)) is new:
            return new  # `from_plain` looks instances up, so they are shared and must not change
        set_attributes(target, get_attributes(new))
        return target


class DataclassAdapter(AttributesAdapter):
    def supports_type(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) and is_pure_python(cls)

    def get_field_defaults(self, cls: Any) -> FieldDefaults:
        return {field.name: _get_default_factory(field) for field in dataclasses.fields(cls)}

    def is_frozen(self, cls: Any) -> bool:
        return bool(cls.__dataclass_params__.frozen)


def _get_default_factory(field: "dataclasses.Field[Any]") -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    if field.default is not dataclasses.MISSING:
        return make_constant_factory(field.default)
    return None if field.init else make_constant_factory(UNSET)


class NamedTupleAdapter(TypeAdapter):
    kind = "named_tuple"

    def supports_type(self, cls: type) -> bool:
        has_fields = issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)
        return has_fields and is_pure_python(cls, tuple)

    def decompose(self, value: Any) -> RecordComponents:
        items = zip(self.get_field_defaults(type(value)), tuple.__iter__(value), strict=True)
        return RecordComponents(dict(items), get_attributes(value))

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        value = tuple.__new__(cls, components.data.values())
        set_attributes(value, components.attributes)
        return value

    def get_field_defaults(self, cls: Any) -> FieldDefaults:
        defaults = getattr(cls, "_field_defaults", {})
        return {
            name: make_constant_factory(defaults[name]) if name in defaults else None for name in cls._fields
        }


class StructSequenceAdapter(NamedTupleAdapter):
    """The named tuples that are written in C, such as `torch.return_types.max`."""

    def supports_type(self, cls: type) -> bool:
        names = getattr(cls, "__match_args__", ())
        return issubclass(cls, tuple) and getattr(cls, "n_fields", None) == len(names)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return cls(tuple(components.data.values()))

    def get_field_defaults(self, cls: Any) -> FieldDefaults:
        return dict.fromkeys(cls.__match_args__)


class EnumAdapter(TypeAdapter):
    """A member is found again by its name, since `auto()` renumbers the values when one is added."""

    kind = "enum"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        return issubclass(cls, enum.Enum)

    def decompose(self, value: Any) -> RecordComponents:
        members = type(value).__members__
        if members.get(value._name_) is value:
            names = [value._name_]
        else:  # several flags, or a member that `_missing_` has made up
            flags = members.items() if isinstance(value, enum.Flag) else ()
            names = [name for name, flag in flags if flag._value_.bit_count() == 1 and flag in value]
            if sum(members[name]._value_ for name in names) != value._value_:
                names = []
        data = value._value_ if _is_primitive(value._value_) else value._name_
        return RecordComponents(data, {"names": names})

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        names = components.attributes["names"]
        for name in names:
            if name not in cls.__members__:
                raise ValueError(f"it has no member {name}. Keep that name as an alias")
        members = [cls.__members__[name] for name in names]
        return reduce(operator.or_, members) if members else cls(components.data)


def _is_primitive(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_primitive, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


class CodeAdapter(TypeAdapter):
    """A class, a function or a sentinel. A restore returns the script's own object, and never calls it."""

    kind = "code"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        return issubclass(cls, (type, FunctionType, BuiltinFunctionType, *SENTINEL))

    def get_named_object(self, value: Any) -> Any:
        return value

    def get_rejection_reason(self, value: Any) -> tuple[str, str] | None:
        is_local = type(value) is FunctionType and "<" in value.__qualname__
        is_bound = type(value) is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None)
        if is_local or is_bound:
            description = f"the function {value.__qualname__}, which its name does not identify"
            return description, "Define it with def at the top level of a module, or leave it out"
        return None

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return cls


class PartialAdapter(TypeAdapter):
    kind = "fields"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        return cls is partial

    def decompose(self, value: Any) -> RecordComponents:
        fields = {"func": value.func, "args": value.args, "keywords": dict(value.keywords)}
        return RecordComponents(fields, {})

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return partial(components.data["func"], *components.data["args"], **components.data["keywords"])


# A dict can offer its items as attributes by being its own `__dict__`, or by keeping each item there too.
# This attribute is then True, or the list of those items.
_ALIASED_ITEMS_KEY = "__dict__"


class _SubclassAdapter(TypeAdapter):
    """A subclass of the built-in type `base`, as a value of that type and its attributes.

    Only the built-in type's own methods touch it. An overridden one may convert or refuse an item.
    """

    kind = "subclass"

    def __init__(self, base: Any) -> None:
        self.base = base

    def supports_type(self, cls: type) -> bool:
        return issubclass(cls, self.base) and is_pure_python(cls, self.base)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return self.update_container(self.base.__new__(cls), components)

    def require_base_type(self, data: Any) -> Any:
        if type(data) is not self.base:
            raise ValueError(f"it was a {type(data).__name__}, and is now a {self.base.__name__}")
        return data


class ImmutableSubclassAdapter(_SubclassAdapter):
    def __init__(self, base: Any, to_base: Callable[[Any], Any]) -> None:
        super().__init__(base)
        self._to_base = to_base
        self.is_opaque = base not in (tuple, *FROZENDICT)

    def decompose(self, value: Any) -> RecordComponents:
        return RecordComponents(self._to_base(value), get_attributes(value, self.base))

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        value = self.base.__new__(cls, self.require_base_type(components.data))
        set_attributes(value, components.attributes, self.base)
        return value


class CollectionSubclassAdapter(_SubclassAdapter):
    """Subclasses of list, set and deque."""

    def decompose(self, value: Any) -> RecordComponents:
        return RecordComponents(self.base(*self._get_init_arguments(value)), get_attributes(value))

    def update_container(self, target: Any, components: RecordComponents) -> Any:
        self.base.__init__(target, *self._get_init_arguments(self.require_base_type(components.data)))
        set_attributes(target, components.attributes)
        return target

    def _get_init_arguments(self, value: Any) -> tuple[Any, ...]:
        items = self.base.__iter__(value)
        return (items, value.maxlen) if self.base is deque else (items,)


class DictSubclassAdapter(_SubclassAdapter):
    def decompose(self, value: Any) -> RecordComponents:
        data = self.base()
        self._replace_items(value, data)
        if get_instance_dict(value) is value:
            return RecordComponents(data, {_ALIASED_ITEMS_KEY: True})
        attributes = get_attributes(value)
        if aliased := [name for name, item in attributes.items() if name in data and data[name] is item]:
            attributes = {name: attributes[name] for name in attributes if name not in aliased}
            attributes[_ALIASED_ITEMS_KEY] = aliased
        return RecordComponents(data, attributes)

    def update_container(self, target: Any, components: RecordComponents) -> Any:
        attributes = dict(components.attributes)
        aliased = attributes.pop(_ALIASED_ITEMS_KEY, ())
        if aliased is True:
            object.__setattr__(target, "__dict__", target)
        elif get_instance_dict(target) is not target:
            items = {key: components.data[key] for key in aliased if key in components.data}
            set_attributes(target, attributes | items)
        self._replace_items(components.data, target)
        return target

    def _replace_items(self, source: Any, destination: Any) -> None:
        # `source` may be another kind of dict, if the class has changed its base since it was saved.
        bases: list[Any] = [OrderedDict, *FROZENDICT]
        base: Any = next((cls for cls in bases if isinstance(source, cls)), dict)
        items = list(base.items(source))
        self.base.clear(destination)
        for key, item in items:
            self.base.__setitem__(destination, key, item)
        if self.base is defaultdict:
            object.__setattr__(destination, "default_factory", getattr(source, "default_factory", None))


def _copy_items(base: Any, value: Any) -> Any:
    return base(base.items(value))


SUBCLASS_ADAPTERS: tuple[TypeAdapter, ...] = (
    *(DictSubclassAdapter(base) for base in (OrderedDict, defaultdict, Counter, dict)),
    *(CollectionSubclassAdapter(base) for base in (list, set, deque)),
    ImmutableSubclassAdapter(tuple, lambda value: tuple(tuple.__iter__(value))),
    *(ImmutableSubclassAdapter(base, partial(_copy_items, base)) for base in FROZENDICT),
    ImmutableSubclassAdapter(frozenset, frozenset),
    ImmutableSubclassAdapter(str, str.__str__),
    ImmutableSubclassAdapter(bytes, lambda value: bytes(memoryview(value))),
    ImmutableSubclassAdapter(int, int.__int__),
    ImmutableSubclassAdapter(float, float.__float__),
    ImmutableSubclassAdapter(complex, complex.__pos__),
    ImmutableSubclassAdapter(Decimal, Decimal),
    ImmutableSubclassAdapter(Fraction, Fraction),
)
