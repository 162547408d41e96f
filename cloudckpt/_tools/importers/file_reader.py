"""Reads one file of any supported format into a tree of tensors and plain data."""

import gc
import io
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors
import torch

from cloudckpt._tools.importers import pytorch, torch7, torch7_models
from cloudckpt._tools.importers.converter import UnmappedTensors, ValueConverter, find_unmapped, join_key_path
from cloudckpt._tools.importers.formats import (
    HEADER_SIZE,
    FileFormat,
    UnreadableFileError,
    detect_format,
    make_corrupted_error,
    make_truncated_error,
)
from cloudckpt._tools.importers.pickles import PickleConverter, UntrustedPickleError
from cloudckpt._tools.importers.tensor_storage import reject_newer_dtype

_GC_THRESHOLD_BYTES = 32 << 20


class FileContents(NamedTuple):
    format: FileFormat
    tree: Any
    notes: list[str]  # each value that was dropped or lost its class
    unmapped: UnmappedTensors  # the tensors that are missing from `tree`


@contextmanager
def open_input_file(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        cause = error.strerror or error
        raise UnreadableFileError(f"The file cannot be read: {cause}. Check it and try again.") from error


def collect_garbage_if_large(size: int) -> None:
    """Before a read of `size` bytes, free the previous file's tensors, which cycles keep alive."""
    if size > _GC_THRESHOLD_BYTES:
        gc.collect()


def read_file(path: Path, *, trust_pickle: bool = False) -> FileContents:
    """Raises `UnreadableFileError` with the cause. The file's code runs only if it is trusted and needed."""
    with open_input_file(path) as file:
        file_format = _detect_file_format(file)
        if file_format in (FileFormat.TORCH7, FileFormat.TORCH7_ASCII):
            root = torch7.parse_torch7(file, text=file_format is FileFormat.TORCH7_ASCII)
            converter = torch7_models.Torch7Converter(root)
            tree = converter.to_plain(root)
            unmapped = find_unmapped(torch7_models.iter_all_tensors(root), tree)
            return FileContents(file_format, tree, converter.notes, unmapped)
        if file_format is FileFormat.SAFETENSORS:
            return _read_safetensors(path)
        return read_pytorch(file, trust_pickle)


def verify_file(path: Path) -> None:
    """Raise `UnreadableFileError` for an unknown format, or for a corrupted zip or safetensors file."""
    with open_input_file(path) as file:
        file_format = _detect_file_format(file)
        if file_format is FileFormat.SAFETENSORS:
            with _open_safetensors(path):
                pass
        elif file_format is FileFormat.ZIP:
            with _translate_parse_errors(file, file_format):
                pytorch.TorchArchive(file).verify_checksums()


def _detect_file_format(file: IO[bytes]) -> FileFormat:
    file_format = detect_format(file.read(HEADER_SIZE))
    file.seek(0)
    return file_format


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except AttributeError as error:  # safetensors asks torch for each dtype by name
        reject_newer_dtype(error.name or "")
        raise
    except safetensors.SafetensorError as error:
        raise UnreadableFileError(f"The file is truncated or corrupted: {error}. Use another copy.") from None


def _read_safetensors(path: Path) -> FileContents:
    with _open_safetensors(path) as file:
        tensors = OrderedDict((name, file.get_tensor(name)) for name in file.offset_keys())
        metadata = {key: text for key, text in (file.metadata() or {}).items() if key != "format"}
    tree = {"model": tensors} | ({"metadata": metadata} if metadata else {})
    return FileContents(FileFormat.SAFETENSORS, tree, [], {})


def read_pytorch(file: IO[bytes], trust_pickle: bool, name: str = "") -> FileContents:
    """Read the output of `torch.save` or libtorch. `name` is the root value's path in the notes."""
    file_format, archive = _detect_file_format(file), None
    if file_format not in (FileFormat.ZIP, FileFormat.TAR, FileFormat.PICKLE):
        raise UnreadableFileError(
            f"The data is in {file_format.value} form. "
            "Save the checkpoint again in torch.save's form, the default."
        )
    with _translate_parse_errors(file, file_format):
        if file_format is FileFormat.ZIP:
            archive = pytorch.TorchArchive(file)
            root, auxiliary = archive.read_contents()
        elif file_format is FileFormat.TAR:
            root, auxiliary = pytorch.read_tar(file)
        else:
            root, auxiliary = pytorch.read_pickle_stream(file), {}
        all_tensors = [pair for top in (root, auxiliary) for pair in PickleConverter().iter_all_tensors(top)]
        if archive:
            archive.reject_unread_data()
        converter = PickleConverter(archive.parse_script_modules() if archive else None)
        try:
            tree, notes = converter.to_plain(root, name), converter.notes
        except UntrustedPickleError:
            if not trust_pickle:
                raise
            tree, notes = _load_trusted_pickle(file, name)
        else:
            if archive and archive.is_torchscript:
                file_format, tree, notes = FileFormat.TORCHSCRIPT, _split_variable_stores(tree), []
            elif trust_pickle and converter.has_unexecuted_code:
                tree, notes = _load_trusted_pickle(file, name)
        return FileContents(file_format, tree, notes, find_unmapped(all_tensors, tree))


@contextmanager
def _translate_parse_errors(file: IO[bytes], file_format: FileFormat) -> Iterator[None]:
    try:
        yield
    except UnreadableFileError:
        raise
    except Exception as error:  # a malformed pickle can raise any exception
        if file_format is not FileFormat.ZIP and file.tell() >= file.seek(0, io.SEEK_END):
            raise make_truncated_error(
                f"it ends at byte {file.tell():,}, in the middle of a value"
            ) from error
        raise make_corrupted_error(f"{type(error).__name__}: {str(error)[:200]}") from error


def _load_trusted_pickle(file: IO[bytes], name: str) -> tuple[Any, list[str]]:
    file.seek(0)
    converter = ValueConverter()
    try:
        root = torch.load(file, map_location="cpu", weights_only=False, encoding="latin1")
        return converter.to_plain(root, name), converter.notes
    except UnreadableFileError:
        raise
    except Exception as error:  # the file's own code may raise anything
        raise UnreadableFileError(
            f"The file's code failed: {type(error).__name__}: {error}. "
            "Put its classes on PYTHONPATH, or import it without --trust-pickle."
        ) from error


def _split_variable_stores(module: dict[str, Any]) -> dict[str, Any]:
    """ocaml-torch spells `store:layer.weight` as `store:layer|weight`, and omits a lone store's name."""
    stores: dict[str, Any] = {}
    for name, tensor in _iter_named_tensors(module, ""):
        store, key = re.fullmatch(r"(?:([^:]+):)?(.*)", name.replace("|", "."), re.DOTALL).groups("model")  # type: ignore[union-attr]
        stores.setdefault(store, OrderedDict())[key] = tensor
    return stores


def _iter_named_tensors(module: dict[str, Any], prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in module.items():
        if isinstance(value, torch.Tensor):
            yield join_key_path(prefix, name), value
        elif isinstance(value, dict):
            yield from _iter_named_tensors(value, join_key_path(prefix, name))
