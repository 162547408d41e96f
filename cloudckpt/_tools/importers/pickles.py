"""Reads a pickle without running it.

Every name that the pickle imports becomes an inert class that only records how it was called.
`PickleConverter` then builds the few kinds of value that it knows from those records.
"""

import argparse
import pathlib
import pickle
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch

from cloudckpt._device.memory import resolve_signs
from cloudckpt._tools.importers.converter import (
    MAX_PATH_LENGTH,
    Array,
    UnconvertibleValueError,
    ValueConverter,
    convert_parameter,
    join_key_path,
    make_state_dict,
)
from cloudckpt._tools.importers.formats import UnreadableFileError
from cloudckpt._tools.importers.tensor_storage import make_strided_view, reject_newer_dtype

_MODULE_ALIASES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
TORCH_DTYPES = {f"torch.{name}": item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
_TENSOR_CONSTRUCTOR = re.compile(r"torch\._utils\._rebuild_tensor(_v[23])?|torch\.(cuda\.)?\w+Tensor")
_SUBCLASS_CONSTRUCTOR = "torch._tensor._rebuild_from_type_v2"
_TENSOR_WRAPPERS = (
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
# Each takes arguments that are plain already, and none allocates more than it was given.
_SAFE_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda data=b"", _=None: _to_bytes(data),
    "builtins.bytearray": lambda data=b"", _=None: _to_bytes(data),
    "builtins.complex": complex,
    "collections.Counter": Counter,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": str,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
}


@dataclass(eq=False)
class LazyStorage:
    """The flat elements of a tensor. They load lazily, since some formats store them after the pickle."""

    load: Callable[[], torch.Tensor]


class PickledCall:
    """A recorded pickle call: `name(*args)`, and any state, entries and items that were then set."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]
    items: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> "PickledCall":
        self = super().__new__(cls)
        self.args, self.state, self.entries, self.items = args, None, [], []
        return self

    def __call__(self, *args: Any) -> "PickledCall":
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


# The C unpickler sizes its memo by an index from the file, so one corrupted byte could allocate gigabytes.
class _RecordingUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type[PickledCall]:
        module = _MODULE_ALIASES.get(module, module).replace("numpy._core", "numpy.core")
        return type("PickledCall", (PickledCall,), {"name": f"{module}.{name}"})


def parse_pickle(file: IO[bytes], load_persistent: Callable[[Any], Any] | None = None) -> Any:
    unpickler = _RecordingUnpickler(file, encoding="latin1")  # keeps the bytes of a Python 2 string
    if load_persistent is not None:
        unpickler.persistent_load = load_persistent  # type: ignore[method-assign,assignment]
    return unpickler.load()


class UntrustedPickleError(UnreadableFileError):
    """Tensors can be reached only by running the file's code."""


class PickleConverter(ValueConverter):
    """Builds plain values from recorded pickle calls.

    `has_unexecuted_code` is true if executing the pickle might have produced more.
    """

    def __init__(self, script_modules: Mapping[str, set[str]] | None = None) -> None:
        """`script_modules` has the parameters and buffers of each class of TorchScript module."""
        super().__init__()
        self.has_unexecuted_code = False
        self._script_modules = script_modules or {}

    def iter_all_tensors(self, root: Any) -> Iterator[tuple[str, Array]]:
        """Yield each tensor and array of the pickle, including those that `to_plain` omits."""
        queue, seen = [("", root)], set()
        for path, value in queue:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, LazyStorage | torch.Tensor):
                yield path, self.to_plain(value)
            elif isinstance(value, PickledCall) and (built := self._build_dense_array(value)) is not None:
                yield path, built
                if value.name == _SUBCLASS_CONSTRUCTOR:
                    queue += [(path, attributes) for attributes in value.args[3:]]
            else:
                queue += [
                    (path if key is None else join_key_path(path, key)[-MAX_PATH_LENGTH:], child)
                    for key, child in _iter_children(value)
                    if not isinstance(child, str | int | float | None)
                ]

    def _build_dense_array(self, call: PickledCall) -> Array | None:
        """Return the result of `call` if it is one dense tensor or array."""
        if _TENSOR_CONSTRUCTOR.fullmatch(call.name) or call.name == _SUBCLASS_CONSTRUCTOR:
            built = self._build_tensor(call, "")
        else:
            try:
                built = self._build_numpy_value(call, "")
            except (UnconvertibleValueError, UntrustedPickleError):
                return None
        return built if isinstance(built, torch.Tensor | np.ndarray) else None

    def convert_node(self, value: Any, path: str) -> Any:
        if isinstance(value, LazyStorage):
            return value.load()
        if isinstance(value, type) and issubclass(value, PickledCall):
            reject_newer_dtype(value.name)
            if value.name not in TORCH_DTYPES:
                raise UnconvertibleValueError(value.name)
            return TORCH_DTYPES[value.name]
        if not isinstance(value, PickledCall):
            return super().convert_node(value, path)
        if value.name == "copyreg._reconstructor":  # how protocols 0 and 1 make any object
            state, value = value.state, value.args[0](*([] if value.args[2] is None else value.args[2:]))
            value.state = state
        if value.name in _SAFE_CONSTRUCTORS:
            return _SAFE_CONSTRUCTORS[value.name](*self.convert_items(value.args, path))
        for build in (self._build_tensor, self._build_numpy_value, self._build_container):
            if (built := build(value, path)) is not None:
                return built
        return self._convert_object(value, path)

    def _build_tensor(self, call: PickledCall, path: str) -> Any:
        name, args = call.name, call.args or call.state
        if _TENSOR_CONSTRUCTOR.fullmatch(name):
            storage, offset, shape, strides, *rest = args
            elements = storage.load()
            if name.endswith("v3"):
                reject_newer_dtype(dtype := rest.pop(2).name)
                elements = elements.view(TORCH_DTYPES[dtype])
            tensor = make_strided_view(elements, offset, *self.convert_items((shape, strides), path))
            flags = rest[2] if len(rest) > 2 else {}
            tensor = resolve_signs(tensor.conj()) if flags.get("conj") else tensor
            return tensor.neg() if flags.get("neg") else tensor
        if name in _TENSOR_WRAPPERS:
            inner = self.to_plain(args[0], path)
            is_parameter = "parameter" in name and isinstance(inner, torch.Tensor)
            return convert_parameter(inner) if is_parameter else inner
        if name == _SUBCLASS_CONSTRUCTOR and _TENSOR_CONSTRUCTOR.fullmatch(args[0].name):
            return self.to_plain(args[0](*args[2]), path)
        if name == "torch._utils._rebuild_sparse_tensor" and args[0].args == ("torch.sparse_coo",):
            indices, data, shape, *rest = self.to_plain(args[1], path)
            coalesced = rest[0] if rest else None
            return torch.sparse_coo_tensor(
                indices, data, shape, is_coalesced=coalesced, check_invariants=True
            )
        return None

    def _build_numpy_value(self, call: PickledCall, path: str) -> Any:
        if call.name == "numpy.core.multiarray.scalar":
            (dtype_call, data), shape, fortran = call.args, (), False
        elif call.name == "numpy.core.multiarray._reconstruct":
            shape, dtype_call, fortran, data = call.state[-4:]
        elif call.name == "numpy.core.numeric._frombuffer":
            data, dtype_call, shape, order = call.args[:4]
            fortran = order == "F"
        else:
            return None
        code, data = dtype_call.args[0], self.to_plain(data, path)
        if code.startswith("O"):
            return data
        if not re.fullmatch(r"[biufcSU][1-9]\d*", code):
            self.has_unexecuted_code = True
            raise UnconvertibleValueError(f"NumPy data of type {code}")
        dtype = np.dtype(code).newbyteorder(dtype_call.state[1])
        elements = np.frombuffer(_to_bytes(data), dtype).astype(dtype.newbyteorder("="))
        array = elements.reshape(shape, order="F" if fortran else "C")
        return array[()] if call.name.endswith("scalar") else array

    def _build_container(self, call: PickledCall, path: str) -> Any:
        name, initial = call.name, call.args[0] if call.args else ()
        if name == "collections.OrderedDict":
            entries = self.convert_pairs(_get_entries(call), path)
            return make_state_dict(entries) if "_metadata" in _get_fields(call) else OrderedDict(entries)
        if name == "_io.BytesIO":
            return _to_bytes(self.to_plain(call.state[0], path))
        if name in ("builtins.set", "builtins.frozenset"):
            return self.to_plain(set(initial) if name == "builtins.set" else frozenset(initial), path)
        if name == "builtins.frozendict":
            return self.to_plain(initial or {}, path)
        if name == "collections.defaultdict":
            return self.convert_pairs(call.entries, path)
        if name == "collections.deque":
            return deque(self.convert_items([*initial, *call.items], path), *call.args[1:])
        if name == "argparse.Namespace":
            return argparse.Namespace(**self.convert_pairs((call.state or {}).items(), path))
        return None

    def _convert_object(self, call: PickledCall, path: str) -> Any:
        """Convert an instance of an unknown class to plain data, without importing that class."""
        fields = _get_fields(call)
        # TorchScript objects have only attributes.
        self.has_unexecuted_code |= not call.name.startswith("__torch__.")
        if "_parameters" in fields and "_modules" in fields:
            return self._build_state_dict(fields, path)
        if "param_groups" in fields and "state" in fields:
            return self._build_optimizer_state(fields, path)
        if call.entries:
            return self.convert_pairs(call.entries, path)
        if call.items:
            return self.convert_items(call.items, path)
        if _contains_storage(call.args if fields else (call.args, call.state)):
            raise UntrustedPickleError(
                f"Only {call.name} can rebuild the tensors in {path or 'the file'}. "
                "If you trust the file to run code, import it with --trust-pickle."
            )
        if call.name in self._script_modules:
            weights = self._script_modules[call.name]
            fields = {
                name: value
                for name, value in fields.items()
                if name in weights or (isinstance(value, PickledCall) and value.name in self._script_modules)
            }
        if call.name.startswith("__torch__."):
            return self.convert_pairs(fields.items(), path)
        return self.convert_attributes(call.name, fields, path)

    def _build_state_dict(self, fields: dict[str, Any], path: str) -> OrderedDict[str, Any]:
        """Reproduce `nn.Module.state_dict`, ignoring any override."""
        state: OrderedDict[str, Any] = OrderedDict()
        non_persistent = self.to_plain(fields.get("_non_persistent_buffers_set"), path) or ()
        for name, tensor in (*_get_entries(fields["_parameters"]), *_get_entries(fields.get("_buffers", {}))):
            if tensor is not None and name not in non_persistent:
                state[name] = self.to_plain(tensor, join_key_path(path, name))
        for name, child in _get_entries(fields["_modules"]):
            for key, tensor in (self.to_plain(child, join_key_path(path, name)) or {}).items():
                state[join_key_path(name, key)] = tensor
        return make_state_dict(state)

    def _build_optimizer_state(self, fields: dict[str, Any], path: str) -> Any:
        """Reproduce `Optimizer.state_dict` as of before 2020, which identified parameters by address."""
        groups = [{**group, "params": [id(p) for p in group["params"]]} for group in fields["param_groups"]]
        state = {id(parameter): item for parameter, item in _get_entries(fields["state"])}
        return self.to_plain({"state": state, "param_groups": groups}, path)


def _to_bytes(data: Any) -> bytes:
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _get_entries(mapping: Any) -> list[tuple[Any, Any]]:
    if isinstance(mapping, dict):
        return [*mapping.items()]
    initial = mapping.args[0] if mapping.args and isinstance(mapping.args[0], list) else []  # as in Python 2
    return [*initial, *mapping.entries]


def _get_fields(call: PickledCall) -> dict[str, Any]:
    """Return the attributes in the object's `__dict__` and `__slots__`."""
    states = call.state if isinstance(call.state, tuple) and len(call.state) == 2 else (call.state,)
    if not all(member is None or isinstance(member, dict) for member in states):
        return {}
    return {name: value for member in states for name, value in (member or {}).items()}


def _iter_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each value that `value` references, with its key if it has one."""
    if isinstance(value, PickledCall):
        yield from ((None, member) for member in (value.args, value.state, value.items))
    if isinstance(value, PickledCall | dict):
        for index, (key, item) in enumerate(value.items() if isinstance(value, dict) else value.entries):
            yield f"#{index}", key
            yield (key if isinstance(key, str | int) else f"#{index}"), item
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((None if len(value) == 1 else index, item) for index, item in enumerate(value))


def _contains_storage(root: Any) -> bool:
    queue, seen = [root], set()
    for value in queue:
        if isinstance(value, LazyStorage):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            queue += [child for _, child in _iter_children(value)]
    return False
