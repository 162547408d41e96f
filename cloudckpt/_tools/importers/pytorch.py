"""The container formats in which PyTorch and libtorch store their pickles and storages."""

import functools
import io
import json
import re
import struct
import tarfile
import zipfile
from typing import IO, Any

import torch

from cloudckpt._tools.importers.formats import (
    NotACheckpointError,
    UnreadableFileError,
    is_tensor_filename,
    make_corrupted_error,
    make_truncated_error,
)
from cloudckpt._tools.importers.pickles import TORCH_DTYPES, LazyStorage, parse_pickle
from cloudckpt._tools.importers.tensor_storage import (
    STORAGE_DTYPES,
    BoundedReader,
    make_strided_view,
    read_elements,
)

_FOREIGN_ARCHIVE_MESSAGE = "The file is a {} archive, but not one that PyTorch wrote. Unpack it first."
_END_OF_ZIP = b"PK\x05\x06"
_END_OF_ZIP_SIZE = 22  # without the comment that may follow
_TENSOR_DATA = re.compile(r"(data|constants|tensors)/[^/]+|data\.pkl")
# How TorchScript's source declares a module. Before PyTorch 1.6 buffers were declared as attributes.
_SCRIPT_MODULE = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = (.*)\n  __buffers__ = (.*)", re.M)

# A file's root value, and by name any other values that may contain tensors.
type PickleContents = tuple[Any, dict[str, Any]]


class TorchArchive:
    """A zip from torch.save, or a TorchScript module (`is_torchscript`), which ocaml-torch writes."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise make_truncated_error(
                "the index at the end of the zip is missing, or other data follows it"
            ) from None
        self._file = file
        self._opened_members: set[zipfile.ZipInfo] = set()
        # The top directory has the name that the file had when it was written.
        self._members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        self.is_torchscript = bool(self._members.keys() & {"constants.pkl", "model.json"})
        self._read_storage = functools.cache(self._read_elements)

    def read_contents(self) -> PickleContents:
        if "byteorder" in self._members and self._read_member("byteorder") != b"little":
            raise UnreadableFileError(
                "A big-endian machine wrote the file. Load and save it again with PyTorch."
            )
        if "model.json" in self._members:
            model = json.loads(self._read_member("model.json"))
            tensors = [*map(self._parse_json_tensor, model.get("tensors", []))]
            return self._parse_json_module(model["mainModule"], tensors), {"tensors": tensors}
        if "data.pkl" not in self._members:
            raise NotACheckpointError(_FOREIGN_ARCHIVE_MESSAGE.format("zip"))
        # TorchScript has more pickles, such as that of its constants. Each has a directory for its storages.
        # Those of a trace's example inputs are empty.
        nonempty = (name for name, info in self._members.items() if "/" in name and info.file_size)
        directories = sorted({name.partition("/")[0] for name in nonempty} - {"data"})
        auxiliary = {name: self._read_pickle(name) for name in directories if f"{name}.pkl" in self._members}
        return self._read_pickle("data"), auxiliary

    def parse_script_modules(self) -> dict[str, set[str]]:
        """Return the parameter and buffer names of each module class. The source is never executed."""
        return {
            f"{name[5:-3].replace('/', '.')}.{match[1]}": set(re.findall(r'"(.*?)", ', match[2] + match[3]))
            for name in self._members
            if name.startswith("code/") and name.endswith(".py")
            for match in _SCRIPT_MODULE.finditer(self._read_member(name).decode())
        }

    def reject_unread_data(self) -> None:
        """Call this after every tensor that the pickles reference has been built."""
        if first := min(info.header_offset for info in self._zip.infolist()):
            raise _make_extra_data_error(first)
        size = self._file.seek(0, io.SEEK_END)
        self._file.seek(max(0, size - 2**16 - _END_OF_ZIP_SIZE))
        tail = self._file.read()
        trailing = tail[tail.rindex(_END_OF_ZIP) + _END_OF_ZIP_SIZE + len(self._zip.comment) :]
        if trailing.strip(b"\0"):
            raise _make_extra_data_error(len(trailing))
        for info in self._zip.infolist():
            name = info.filename.partition("/")[2] or info.filename
            is_unread = info.file_size and info not in self._opened_members
            if is_unread and (_TENSOR_DATA.fullmatch(name) or is_tensor_filename(name)):
                raise UnreadableFileError(
                    f"The zip has a member, {info.filename!r}, that its checkpoint does not refer to. "
                    "Take it out, or load the file with PyTorch and save it again."
                )

    def verify_checksums(self) -> None:
        """Read every member, which compares it with its checksum."""
        for name in self._members:
            with self._open_member(name) as member:
                while member.read(1 << 20):
                    pass

    def _read_pickle(self, name: str) -> Any:
        def load_storage(identity: Any) -> LazyStorage:
            _, storage_class, key, *_ = identity
            return LazyStorage(lambda: self._read_storage(f"{name}/{key}", _get_storage_dtype(storage_class)))

        return parse_pickle(io.BytesIO(self._read_member(f"{name}.pkl")), load_storage)

    def _parse_json_module(self, module: Any, tensors: list[torch.Tensor]) -> dict[str, Any]:
        submodules, parameters = module.get("submodules", []), module.get("parameters", [])
        children = {child["name"]: self._parse_json_module(child, tensors) for child in submodules}
        return children | {item["name"]: tensors[int(item["tensorId"])] for item in parameters}

    def _parse_json_tensor(self, tensor: Any) -> torch.Tensor:
        elements = self._read_storage(
            tensor["data"]["key"], TORCH_DTYPES[f"torch.{tensor['dataType'].lower()}"]
        )
        shape, strides = ([int(n) for n in tensor.get(field, [])] for field in ("dims", "strides"))
        return make_strided_view(elements, int(tensor.get("offset", 0)), shape, strides)

    def _open_member(self, name: str) -> IO[bytes]:
        if name not in self._members:
            raise make_corrupted_error(f"its member {name!r} is missing")
        info = self._members[name]
        self._opened_members.add(info)
        if getattr(info, "CRC", None) == 0:  # torch.save can be told to leave checksums out
            del info.CRC
        return self._zip.open(info)

    def _read_member(self, name: str) -> bytes:
        with self._open_member(name) as member:
            return member.read()

    def _read_elements(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        with self._open_member(name) as member:
            return read_elements(member, self._members[name].file_size // dtype.itemsize, dtype)


def read_pickle_stream(file: IO[bytes]) -> Any:
    """Read the format of 2017 to 2020: five pickles, then the storages."""
    reader = BoundedReader(file)
    dtypes: dict[Any, torch.dtype] = {}
    storages: dict[Any, torch.Tensor] = {}

    def load_storage(identity: Any) -> Any:
        if identity[0] == "module":
            return identity[1]  # the class; its source text follows
        _, storage_class, key, _, _, view = identity
        dtypes[key] = _get_storage_dtype(storage_class)
        return LazyStorage(lambda: storages[key] if view is None else storages[key].narrow(0, *view[1:]))

    for _ in ("magic number", "version", "machine"):
        parse_pickle(file)
    root = parse_pickle(file, load_storage)
    for key in parse_pickle(file):
        storages[key] = _read_sized_elements(reader, dtypes[key])
    _reject_trailing_data(file)
    return root


def read_tar(file: IO[bytes]) -> PickleContents:
    """Read the tar format of the earliest PyTorch releases."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        if "sys_info" not in tar.getnames():
            raise NotACheckpointError(_FOREIGN_ARCHIVE_MESSAGE.format("tar"))
        storages, tensors, pickled = map(tar.extractfile, ("storages", "tensors", "pickle"))
        if storages is None or tensors is None or pickled is None:
            raise make_corrupted_error("a member of the tar is not a file")
        found: dict[int, torch.Tensor] = {}
        reader = BoundedReader(storages)
        for _ in range(parse_pickle(storages)):
            key, _, storage_class = parse_pickle(storages)
            found[key] = _read_sized_elements(reader, _get_storage_dtype(storage_class))
        unused = set(found)
        for key, base_key, start, count in parse_pickle(storages):
            found[key] = found[base_key].narrow(0, start, count)
            unused.discard(base_key)
        reader = BoundedReader(tensors)
        for _ in range(parse_pickle(tensors)):
            key, storage, _ = parse_pickle(tensors)
            (rank,) = struct.unpack("<i4x", reader.read(8))
            *numbers, offset = reader.read_tensor(2 * rank + 1, torch.int64).tolist()
            shape, strides = (numbers[:rank], numbers[rank:]) if rank else ([0], [1])  # no scalars yet
            found[key] = make_strided_view(found.get(storage, torch.empty(0)), offset, shape, strides)
            unused.discard(storage)
            unused.add(key)
        root = parse_pickle(
            pickled, lambda key: key[0] if isinstance(key, tuple) else LazyStorage(lambda: found[int(key)])
        )
        file.seek(tar.offset)
        _reject_trailing_data(file)
        return root, {"tensors": {key: found[key] for key in sorted(unused)}}


def _make_extra_data_error(count: int) -> UnreadableFileError:
    return UnreadableFileError(
        f"The file has {count:,} bytes outside its checkpoint, as after several calls of torch.save on one "
        "file. Load each part with PyTorch, and save them together as one dict."
    )


def _reject_trailing_data(file: IO[bytes]) -> None:
    """Only padding may follow a checkpoint."""
    end = file.tell()
    while block := file.read(1 << 20):
        if block.strip(b"\0"):
            raise _make_extra_data_error(file.seek(0, io.SEEK_END) - end)


def _read_sized_elements(reader: BoundedReader, dtype: torch.dtype) -> torch.Tensor:
    return reader.read_tensor(int.from_bytes(reader.read(8), "little"), dtype)


def _get_storage_dtype(storage_class: Any) -> torch.dtype:
    name = storage_class.name
    if (stem := name.rpartition(".")[2].removesuffix("Storage")) not in STORAGE_DTYPES:
        raise UnreadableFileError(f"A checkpoint cannot hold a {name}. Dequantize it and save again.")
    return STORAGE_DTYPES[stem]
