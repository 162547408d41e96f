"""The scalars of Python and torch, and standard library values such as dates, UUIDs and decimals."""

import datetime as dt
import math
import operator
import pathlib
import struct
import zoneinfo
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import torch

from cloudckpt._device.memory import DTYPE_NAMES, DTYPES
from cloudckpt._errors import ConfigError
from cloudckpt._format.nodes import SCALAR_PARSERS, RawNode, ValueNode, make_body_error, to_base64
from cloudckpt._state.handlers.base import DecodeContext, EncodeContext, Handler
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error

_PATH_TYPES: dict[str, type] = {
    cls.__name__: cls for cls in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
}
_TORCH_CONSTANT_TYPES = torch.layout, torch.memory_format


class _ScalarHandler(Handler):
    can_be_key = True

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        return SCALAR_PARSERS[self.tag](node.body)


class ConstantHandler(_ScalarHandler):
    """None and booleans, as bare JSON."""

    types = type(None), bool

    def encode(self, value: bool | None, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return value


class IntHandler(_ScalarHandler):
    """Integers. Those beyond 64 bits are stored in hex."""

    tag, types = "int", (int,)

    def encode(self, value: int, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return value if -(2**63) <= value < 2**63 else {self.tag: f"{value:x}"}


class FloatHandler(_ScalarHandler):
    """Floats. An infinity or a NaN is stored as its bits."""

    tag, types = "float", (float,)

    def encode(self, value: float, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return value if math.isfinite(value) else {self.tag: struct.pack(">d", value).hex()}


class StrHandler(_ScalarHandler):
    """Strings. JSON cannot hold lone surrogates, which come from file names that are not UTF-8."""

    tag, types = "str", (str,)

    def encode(self, value: str, encoder: EncodeContext, path: KeyPath) -> RawNode:
        try:
            value.encode()
        except UnicodeEncodeError:
            return {self.tag: to_base64(value.encode(errors="surrogatepass"))}
        return value


class PathHandler(_ScalarHandler):
    """The paths of pathlib, as the name of their class and a string node."""

    tag, types = "path", tuple(_PATH_TYPES.values())

    def encode(self, value: pathlib.PurePath, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: [type(value).__name__, encoder.encode(str(value), path)]}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        cls, text = _PATH_TYPES[node.body[0]], node.body[1]
        return cls(text if type(text) is str else SCALAR_PARSERS["str"](text["str"]))


class DtypeHandler(_ScalarHandler):
    tag, types = "dtype", (torch.dtype,)

    def encode(self, value: torch.dtype, encoder: EncodeContext, path: KeyPath) -> RawNode:
        if value not in DTYPE_NAMES:
            raise make_unsupported_error(path, f"the dtype {value}", "Save its name instead")
        return {self.tag: DTYPE_NAMES[value]}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        return DTYPES[node.body]


class ConversionHandler(_ScalarHandler):
    """A scalar that two functions convert to a JSON body and back."""

    def __init__(
        self, tag: str, types: tuple[type, ...], to_body: Callable[[Any], Any], parse: Callable[[Any], Any]
    ) -> None:
        self.tag, self.types, self._to_body, self._parse = tag, types, to_body, parse

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: self._to_body(value)}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        return self._parse(node.body)


def _encode_complex(value: complex) -> str:
    return struct.pack(">dd", value.real, value.imag).hex()


def _encode_range(value: range) -> list[str]:
    return [f"{number:x}" for number in (value.start, value.stop, value.step)]


def _encode_torch_constant(value: object) -> str:
    return str(value).removeprefix("torch.")


def _parse_torch_constant(name: str) -> Any:
    if type(value := vars(torch).get(name)) not in _TORCH_CONSTANT_TYPES:
        raise make_body_error("torch_constant")
    return value


SCALAR_HANDLERS = (
    *(ConstantHandler(), IntHandler(), FloatHandler(), StrHandler(), PathHandler(), DtypeHandler()),
    ConversionHandler("complex", (complex,), _encode_complex, SCALAR_PARSERS["complex"]),
    ConversionHandler("range", (range,), _encode_range, SCALAR_PARSERS["range"]),
    ConversionHandler("size", (torch.Size,), list, torch.Size),
    ConversionHandler("device", (torch.device,), str, lambda body: torch.device(str(body))),
    ConversionHandler("torch_constant", _TORCH_CONSTANT_TYPES, _encode_torch_constant, _parse_torch_constant),
)


class ArgumentsHandler(_ScalarHandler):
    """An instance of `cls`, as the list of arguments for `build`, which defaults to `cls`."""

    def __init__(
        self, tag: str, cls: type, get_arguments: Callable[[Any], Iterable[Any]], build: Any = None
    ) -> None:
        self.tag, self.types, self._get_arguments, self._build = tag, (cls,), get_arguments, build or cls

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        try:
            arguments = list(self._get_arguments(value))
        except ValueError as error:
            raise make_unsupported_error(path, str(error), "Save it as text instead") from None
        return {self.tag: [encoder.encode_key(argument, path) for argument in arguments]}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        if type(node.body) is not list:
            raise make_body_error(self.tag)
        return self._build(*decoder.decode_items(node.body))


def _get_time_arguments(value: dt.datetime | dt.time) -> list[Any]:
    zone = value.tzinfo
    if zone is not None and type(zone) is not dt.timezone and not _is_named_zone(zone):
        # Another library's zone cannot be built without that library. Its offset gives the same instant.
        if (offset := value.utcoffset()) is None:
            raise ValueError(f"a time in a {type(zone).__name__} without an offset")
        zone = dt.timezone(offset)
    text = value.replace(tzinfo=None).isoformat()
    return [text] if zone is None and not value.fold else [text, zone, value.fold]


def _make_time_handler(cls: type[dt.datetime] | type[dt.time]) -> ArgumentsHandler:
    def parse_time(text: str, zone: dt.tzinfo | None = None, fold: int = 0) -> Any:
        return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)

    return ArgumentsHandler(cls.__name__, cls, _get_time_arguments, parse_time)


def _is_named_zone(zone: dt.tzinfo) -> bool:
    return type(zone) is zoneinfo.ZoneInfo and zone.key is not None


def _get_zone_arguments(zone: zoneinfo.ZoneInfo) -> list[Any]:
    if not _is_named_zone(zone):
        raise ValueError("a time zone that was read from a file and has no key")
    return [zone.key]


def _load_zone(key: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError:  # the checkpoint is intact, so a restore must not fall back
        raise ConfigError(
            f"The checkpoint holds the time zone {key!r}, which this machine lacks. Run: pip install tzdata"
        ) from None


def _get_offset_arguments(zone: dt.timezone) -> list[Any]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return [offset] if name == dt.timezone(offset).tzname(None) else [offset, name]


def _make_fraction(numerator: int, denominator: int) -> Fraction:
    # Never from text: Fraction("1e999999999") would compute for hours.
    return Fraction(operator.index(numerator), operator.index(denominator))


STDLIB_HANDLERS = (
    _make_time_handler(dt.datetime),
    _make_time_handler(dt.time),
    ArgumentsHandler("date", dt.date, lambda date: [date.isoformat()], dt.date.fromisoformat),
    ArgumentsHandler("timedelta", dt.timedelta, lambda span: [span.days, span.seconds, span.microseconds]),
    ArgumentsHandler("timezone", dt.timezone, _get_offset_arguments),
    ArgumentsHandler("zone", zoneinfo.ZoneInfo, _get_zone_arguments, _load_zone),
    ArgumentsHandler("uuid", UUID, lambda value: [str(value)]),
    ArgumentsHandler("decimal", Decimal, lambda value: [str(value)]),
    ArgumentsHandler("fraction", Fraction, Fraction.as_integer_ratio, _make_fraction),
    ArgumentsHandler("slice", slice, lambda value: [value.start, value.stop, value.step]),
)
