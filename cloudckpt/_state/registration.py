"""The public `register`."""

from collections.abc import Callable
from typing import Any

from cloudckpt._errors import ConfigError
from cloudckpt._state.values.adapters import registry
from cloudckpt._state.values.adapters.base import TypeAdapter, is_pure_python
from cloudckpt._state.values.adapters.stdlib import CodeAdapter, CustomAdapter


def register[T: Callable[..., Any]](
    cls: T, to_plain: Callable[[Any], Any] | None = None, from_plain: Callable[[Any], Any] | None = None
) -> T:
    """Let `restore` and `load` rebuild instances of `cls`.

    Args:
        cls: A class, or a function that the state refers to by name.
        to_plain: Converts an instance to any value that can be saved. By default, an instance is stored as
            its fields or attributes.
        from_plain: Converts the result of `to_plain` back to an instance. Pass both functions or neither.

    Returns:
        `cls`, so that `register` can be used as a decorator.

    Raises:
        ConfigError: `cls` is neither a class nor a function, or only one conversion function is given. Also
            if they are given for a type that cloudckpt stores natively, such as a tensor or an object with
            `state_dict()`, or omitted for a class whose attributes do not hold all of its state.
    """
    from cloudckpt._state.handlers.registry import LISTED_TYPES  # imports torch

    if not CodeAdapter().supports_type(type(cls)):
        raise ConfigError(f"register() takes a class, and got a {type(cls).__name__}. Pass its type.")
    is_native = isinstance(cls, type) and (registry.is_non_record_type(cls) or cls in LISTED_TYPES)
    adapter: TypeAdapter | None = None
    if to_plain is not None or from_plain is not None:
        if not (callable(to_plain) and callable(from_plain) and isinstance(cls, type)):
            raise ConfigError("register() takes a class with both to_plain and from_plain, or with neither.")
        if is_native:
            raise ConfigError(
                f"{cls.__qualname__} is a built-in value, a tensor or an object with state_dict(), which "
                "cloudckpt stores in its own way. Leave to_plain and from_plain out."
            )
        adapter = CustomAdapter(cls, to_plain, from_plain)
    elif isinstance(cls, type) and not is_native and not registry.get_type_adapter(cls):
        if not is_pure_python(cls):
            raise ConfigError(
                f"The attributes of a {cls.__qualname__} do not hold all of it. Pass to_plain and from_plain."
            )
        adapter = registry.ATTRIBUTES_ADAPTER
    registry.add_registration(cls, adapter)
    return cls
