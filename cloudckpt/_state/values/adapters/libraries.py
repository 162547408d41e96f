"""Type adapters for pydantic and OmegaConf. Only the user's script imports these libraries."""

import copy
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from cloudckpt._state.values.adapters.base import FieldDefaults, RecordComponents, TypeAdapter, get_attributes

_FIELDS_SET = "__pydantic_fields_set__"


def _inherits_from(cls: type, module: str, *names: str) -> bool:
    namespace = vars(sys.modules[module]) if sys.modules.get(module) else {}
    return any(name in namespace and namespace[name] in cls.__mro__ for name in names)


class PydanticAdapter(TypeAdapter):
    """Rebuilds a model as pickle does, without validators, which could change a value a second time."""

    kind = "fields"

    def supports_type(self, cls: type) -> bool:
        return _inherits_from(cls, "pydantic.main", "BaseModel") and hasattr(cls, "model_fields")

    def decompose(self, value: Any) -> RecordComponents:
        stored = get_attributes(value)
        data = {name: stored[name] for name in type(value).model_fields if name in stored}
        attributes = (value.__pydantic_private__ or {}) | {_FIELDS_SET: set(value.model_fields_set)}
        return RecordComponents(data | (value.model_extra or {}), attributes)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return self._set_fields(object.__new__(cls), components)

    def update_container(self, target: Any, components: RecordComponents) -> Any:
        cls = type(target)
        return self._set_fields(object.__new__(cls) if cls.model_config.get("frozen") else target, components)

    def get_field_defaults(self, cls: Any) -> FieldDefaults:
        return {
            name: None if field.is_required() else partial(field.get_default, call_default_factory=True)
            for name, field in cls.model_fields.items()
        }

    def get_field_types(self, cls: Any) -> Iterable[Any]:
        return [field.annotation for field in cls.model_fields.values()]

    def allows_extra_fields(self, cls: Any) -> bool:
        return bool(cls.model_config.get("extra") == "allow")

    def _set_fields(self, value: Any, components: RecordComponents) -> Any:
        cls, extra, private = type(value), dict(components.data), dict(components.attributes)
        fields_set = set(private.pop(_FIELDS_SET, extra)) & set(extra)
        declared = {name: extra.pop(name) for name in cls.model_fields if name in extra}
        object.__setattr__(value, "__dict__", declared)
        object.__setattr__(value, _FIELDS_SET, fields_set)
        if not cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_extra__", extra if self.allows_extra_fields(cls) else None)
            object.__setattr__(value, "__pydantic_private__", private if cls.__private_attributes__ else None)
        return value


class SecretAdapter(TypeAdapter):
    """A secret is never stored. A restore keeps the target's value."""

    kind = "secret"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        pydantic_bases = (parent for parent in cls.__mro__ if str(parent.__module__).startswith("pydantic."))
        return any("get_secret_value" in vars(parent) for parent in pydantic_bases)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return target


class UrlAdapter(TypeAdapter):
    """pydantic's URLs. One with a password is a secret."""

    kind = "subclass"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        return _inherits_from(cls, "pydantic.networks", "AnyUrl", "PostgresDsn", "MongoDsn", "NatsDsn")

    def decompose(self, value: Any) -> RecordComponents:
        hosts = value.hosts() if hasattr(value, "hosts") else [{"password": value.password}]
        return RecordComponents(None if any(host["password"] for host in hosts) else str(value), {})

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        return target if components.data is None else cls(components.data)


class OmegaConfAdapter(TypeAdapter):
    """Interpolations stay as they are written, so that what they read from the environment is not stored."""

    kind = "config"
    is_opaque = True

    def supports_type(self, cls: type) -> bool:
        return _inherits_from(cls, "omegaconf.base", "Container")

    def decompose(self, value: Any) -> RecordComponents:
        api = sys.modules["omegaconf"].OmegaConf
        flags = {"readonly": api.is_readonly(value), "struct": api.is_struct(value)}
        attributes = {name: True for name, is_set in flags.items() if is_set}
        return RecordComponents(api.to_container(value, resolve=False), attributes)

    def build(self, cls: Any, components: RecordComponents, target: Any) -> Any:
        if target is not None:  # a copy keeps its schema, its flags and its parent
            return self._update_config(copy.deepcopy(target), components.data)
        api = sys.modules["omegaconf"].OmegaConf
        config = cls(components.data, flags={"allow_objects": True})
        api.set_readonly(config, components.attributes.get("readonly"))
        api.set_struct(config, components.attributes.get("struct"))
        return config

    def update_opaque(self, target: Any, new: Any) -> Any:
        return self._update_config(target, self.decompose(new).data)

    def _update_config(self, config: Any, data: Any) -> Any:
        omegaconf = sys.modules["omegaconf"]
        api, current = omegaconf.OmegaConf, self.decompose(config).data
        if type(current) is not type(data):
            raise ValueError(f"it was a {type(data).__name__}, and is now a {type(current).__name__}")
        if type(current) not in (dict, list):  # it is immutable
            return type(config)(data)
        if type(current) is list:
            if list(map(type, current)) != list(map(type, data)):
                with omegaconf.flag_override(config, ["readonly", "struct"], [False, False]):
                    config.merge_with(data)
                return config
            current, data = dict(enumerate(current)), dict(enumerate(data))
        # A job cannot remove keys from a config with a schema, so there they are new settings, and stay.
        is_closed = api.is_list(config) or api.is_struct(config) or api.get_type(config) is not dict
        nested_keys = []
        with omegaconf.flag_override(config, ["readonly", "struct"], [False, False]):
            for key in [] if is_closed else [key for key in current if key not in data]:
                del config[key]
            for key, item in data.items():
                if type(item) not in (dict, list):
                    config[key] = item
                elif type(current.get(key)) is type(item):
                    nested_keys.append(key)
                else:  # only a merge gives it the type that a schema asks for
                    config[key] = omegaconf.MISSING
                    config.merge_with({key: item})
        for key in nested_keys:  # outside `flag_override`, so that they inherit the real flags
            self._update_config(config[key], data[key])
        return config
