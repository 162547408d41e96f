"""Hyperparameters as data. Only `load_from_checkpoint` reads them, and a resume keeps the model's own."""

import inspect
import logging
import os
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from cloudckpt._errors import UnsupportedValueError
from cloudckpt._format.manifest import ITEM_SIZES
from cloudckpt._state.encode import capture_state
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.adapters.base import get_stored_name
from cloudckpt._state.values.adapters.registry import get_type_adapter

_log = logging.getLogger("cloudckpt")
_HYPERPARAMETER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_INEXACT_NAMES_KEY = "cloudckpt_inexact_hyper_parameters"  # lists those that are not stored exactly
_MAX_DEPTH = 16
_LOADABLE_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.Tensor, torch.dtype, torch.device)


def make_storable(checkpoint: dict[str, Any], owners: Iterable[Any]) -> None:
    """Replace the hyperparameters of `owners`, a model and a data module. The originals are not changed."""
    for owner in owners:
        if owner is None or owner.CHECKPOINT_HYPER_PARAMS_KEY not in checkpoint:
            continue
        if owner.CHECKPOINT_HYPER_PARAMS_TYPE in checkpoint:
            # It was OmegaConf's class. For any text, Lightning builds a dict with attribute access.
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = "AttributeDict"
        original, stored = checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY], {}
        defaults = {name: p.default for name, p in inspect.signature(type(owner).__init__).parameters.items()}
        if (adapter := get_type_adapter(type(original))) and adapter.kind == "config":
            original = _resolve_config(original)
        for name, value in original.items():
            inexact: list[object] = []
            stored[name] = _to_storable(value, inexact, 0)
            if inexact and name in defaults and defaults[name] is value:
                del stored[name]  # the constructor supplies it
            elif inexact:
                checkpoint.setdefault(_INEXACT_NAMES_KEY, []).append(name)
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = stored


def warn_if_inexact(checkpoint: dict[str, Any]) -> None:
    if names := checkpoint.get(_INEXACT_NAMES_KEY):
        _log.warning(
            "A checkpoint holds no code, so it only describes some hyperparameters. Pass them to "
            "load_from_checkpoint: %s. A resume does not need them.",
            ", ".join(f"{name}=..." for name in names),
        )


def _to_storable(value: Any, inexact: list[object], depth: int) -> Any:
    """Convert `value` to data that loads without any class. Append unconvertible values to `inexact`."""
    if type(value) in (type(None), bool, int, float, str):
        return value  # a fast path, since a vocabulary may be a hyperparameter
    convert = partial(_to_storable, inexact=inexact, depth=depth + 1)
    value_type, adapter = type(value), get_type_adapter(type(value))
    if depth > _MAX_DEPTH or get_state_accessor(value):
        return _describe_unstorable(value, inexact)
    if isinstance(value, Namespace | SimpleNamespace):
        return _to_namespace(convert(vars(value)))
    if isinstance(value, dict):
        try:
            items = {convert(key): convert(item) for key, item in value.items()}
        except TypeError:  # a key is a record, whose data cannot be a key
            return _describe_unstorable(value, inexact)
        dict_type = value_type if value_type in (OrderedDict, Counter) else dict
        return _to_namespace(items) if adapter else dict_type(items)
    if value_type in (list, tuple, deque, set, frozenset):
        members = [convert(item) for item in value]
        return (
            value_type(members) if value_type not in (set, frozenset) or members == list(value) else members
        )
    if adapter is not None:
        if adapter.kind in ("code", "secret") or value_type is partial:
            return _describe_unstorable(value, inexact)
        data = _resolve_config(value) if adapter.kind == "config" else adapter.decompose(value).data
        if adapter.kind == "enum" and value != data:
            inexact.append(value)  # unlike a member of a `str` enum, it does not equal its value
        if adapter.kind == "named_tuple":
            return convert(tuple(value))
        return _to_namespace(convert(data)) if adapter.kind in ("fields", "config") else convert(data)
    try:
        capture_state({"value": value}, with_rng=False)
    except UnsupportedValueError:
        return _describe_unstorable(value, inexact)
    return value


def _to_namespace(data: Any) -> Any:
    """A Namespace marks data that the model may read by attribute."""
    has_names = isinstance(data, dict) and all(isinstance(key, str) for key in data)
    return Namespace(**data) if has_names else data


def _describe_unstorable(value: Any, inexact: list[object]) -> str:
    """It is built from names alone, since a `repr` may show a secret."""
    inexact.append(value)
    return f"<{get_stored_name(value.func if type(value) is partial else value).replace(':', '.')}>"


def _resolve_config(config: Any) -> Any:
    """An OmegaConf config with its interpolations filled in, except with text from the environment."""
    api = sys.modules["omegaconf"].OmegaConf
    variables = re.findall(r"oc\.env:\W*(\w+)", str(api.to_container(config._get_root())))
    secrets = [text for name in variables if (text := os.environ.get(name))]

    def resolve_node(node: Any) -> Any:
        data = api.to_container(node)
        for key in list(data) if isinstance(data, dict) else range(len(data or ())):
            with suppress(Exception):  # a value that is missing or cannot be resolved stays as it is written
                value = node[key]
                if api.is_config(value):
                    data[key] = _to_namespace(resolve_node(value))
                elif not any(secret in str(value) for secret in secrets):
                    data[key] = value
        return data

    return resolve_node(config)


def make_loadable(checkpoint: dict[str, Any]) -> None:
    """Leave only values that `torch.load` takes with `weights_only`, as Lightning calls it."""
    for key in checkpoint.keys() & _HYPERPARAMETER_KEYS:
        stored = checkpoint[key]
        checkpoint[key] = _to_loadable(vars(stored) if isinstance(stored, Namespace) else stored)


def _to_loadable(value: Any) -> Any:
    if isinstance(value, Namespace):
        # An OrderedDict may have attributes, so both `config.lr` and `config["lr"]` work, with no class.
        fields = OrderedDict(_to_loadable(vars(value)))
        vars(fields).update({name: item for name, item in fields.items() if not hasattr(OrderedDict, name)})
        return fields
    if isinstance(value, dict):
        return type(value)({_to_loadable(key): _to_loadable(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set):
        return type(value)(map(_to_loadable, value))
    if isinstance(value, deque | range | frozenset):
        return tuple(map(_to_loadable, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value) if value.dtype.name in ITEM_SIZES else _to_loadable(value.tolist())
    return value if isinstance(value, _LOADABLE_TYPES) else str(value)  # such as a path or a date
