"""Classifies a file by its header and its name. The name gives no format: some PyTorch files end in .t7."""

import enum
import re

HEADER_SIZE = 512
_MAX_SAFETENSORS_HEADER = 100_000_000
# torch.save's magic number as a pickle of protocol 2 or later (perhaps in a frame), or 0 and 1.
_PYTORCH_MAGIC = re.compile(
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8|L119547037146038801333356L", re.DOTALL
)
# The first member of a zip from PyTorch, and the first value of a Torch7 checkpoint: a table or an object.
_PYTORCH_ZIP = re.compile(rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/0|version)", re.DOTALL)
TORCH7_ROOT = re.compile(rb"[\x03\x04]\0\0\0\x01\0\0\0|[34]\n1\n\d+\n(V |[12]\n)")
_OTHER_FILE_TYPES = [
    (rb"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to get the file itself"),
    (rb"\s*<(?i:!doctype|html|\?xml)", "a web page, perhaps of a failed download. Get the file again"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed. Unpack it first"),
    (rb"\x89HDF", "an HDF5 file. Convert it to a PyTorch state dict first"),
    (rb"\x80[\x02-\x05]", "a pickle that torch.save did not write. Save it again with torch.save"),
]

_EXTENSION_PATTERN = re.compile(r"\.(pt|pth|pth\.tar|ckpt|th|t7|net|safetensors|ot|ot\.\d+|ot\.final)$", re.I)
# Tensors in a format that is not imported. Logs and data also end in .npy, .h5 or .zip, so those endings
# count only after a word such as "model".
_OTHER_WEIGHTS_PATTERN = re.compile(
    r"\.(distcp|pt2|gguf|onnx|keras|nemo|pdparams|(pt|pth|pth\.tar|ckpt|t7|safetensors)\.(gz|bz2|xz|zst|zip))$"
    r"|^((pytorch|adapter|diffusion_pytorch)_model.*|optimizer)\.bin$|\.data-\d{5}-of-\d{5}$"
    r"|(checkpoint|ckpt|model|weights|snapshot|(?<![a-z])ema)[^.]*\.(npy|npz|h5|hdf5|msgpack|zip|tar|tgz|tar\.\w+)$",
    re.I,
)
_WORD_START = r"(?:^|[^a-z]|model|net|best)"  # many other words end in "ep" or "iter"
_NUMBER_PATTERNS = [
    r"\.(\d{1,18})$",
    rf"(?:step|iteration|{_WORD_START}iter)s?[-_=]?(\d{{1,18}})(?!\d)",
    rf"(?:epoch|ckpt|checkpoint|{_WORD_START}ep)[-_=]?(\d{{1,18}})(?!\d)",
    r"(?:^|[-_=])(\d{1,18})(?=$|[-_]|\.\D)",  # a separate number, not a part of a metric or a hash
    r"^(?:model|net|weights|snapshot)(\d{1,18})\.\D",  # but not resnet50.pth
]
_FALLBACK_NUMBER_PATTERN = r"(?:ep|iters?)(\d{1,18})(?!\d)"
_RUN_NUMBER_PATTERN = re.compile(r"(?<![a-z])(?:run|seed|fold|trial|exp|version|sweep)[-_=]?\d+")


class UnreadableFileError(Exception):
    """A file cannot be imported. The message is the cause; the handler adds the file's name."""


class NotACheckpointError(UnreadableFileError):
    """A file is no checkpoint at all, rather than a corrupted one."""


class TruncatedFileError(UnreadableFileError):
    """A file ends before its contents do."""


class FileFormat(enum.Enum):
    """The file formats that can be imported."""

    ZIP = "PyTorch zip"
    TORCHSCRIPT = "ocaml-torch"  # starts like ZIP; only its members distinguish them
    PICKLE = "pre-zip PyTorch"
    TAR = "PyTorch tar"
    SAFETENSORS = "safetensors"
    TORCH7 = "Torch7"
    TORCH7_ASCII = "Torch7 ASCII"


def make_truncated_error(detail: str) -> UnreadableFileError:
    return TruncatedFileError(f"The file is truncated: {detail}. Use a whole copy or an earlier checkpoint.")


def make_corrupted_error(detail: str) -> UnreadableFileError:
    return UnreadableFileError(f"The file is corrupted: {detail}. Use another copy or an earlier checkpoint.")


def has_checkpoint_signature(header: bytes) -> bool:
    """Stricter than `detect_format`, for a file that is not read: most zips and tars are not checkpoints."""
    signatures = (_PYTORCH_ZIP, _PYTORCH_MAGIC, TORCH7_ROOT)
    return _is_safetensors(header) or any(signature.match(header) for signature in signatures)


def _is_safetensors(header: bytes) -> bool:
    return header[8:9] == b"{" and int.from_bytes(header[:8], "little") <= _MAX_SAFETENSORS_HEADER


def detect_format(header: bytes) -> FileFormat:
    """Return the format of the file whose first `HEADER_SIZE` bytes are `header`."""
    if not header:
        raise NotACheckpointError("The file is empty. Use a whole copy or an earlier checkpoint.")
    if _is_safetensors(header):
        return FileFormat.SAFETENSORS
    if header.startswith(b"PK\x03\x04"):
        return FileFormat.ZIP
    if _PYTORCH_MAGIC.match(header):
        return FileFormat.PICKLE
    if re.match(rb"[0-8]\n", header):
        return FileFormat.TORCH7_ASCII
    if re.match(rb"[\x00-\x08]\0\0\0", header):
        return FileFormat.TORCH7
    if header[257:262] == b"ustar":
        return FileFormat.TAR
    for signature, description in _OTHER_FILE_TYPES:
        if re.match(signature, header):
            raise NotACheckpointError(f"The file is {description}.")
    raise NotACheckpointError(
        f"The file starts with {header[:8]!r}, as no PyTorch, safetensors, Torch7 or ocaml-torch file does. "
        "Check that it is the file you meant."
    )


def has_checkpoint_extension(name: str) -> bool:
    """Whether a file with this name should be in one of the formats that are imported."""
    return bool(_EXTENSION_PATTERN.search(name))


def is_tensor_filename(name: str) -> bool:
    """Whether a file with this name holds a model's tensors, in any format."""
    return has_checkpoint_extension(name) or bool(_OTHER_WEIGHTS_PATTERN.search(name))


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.endswith(".tmp") or name == "lost+found"


def parse_number(name: str) -> int | None:
    """Return the step or the epoch. A run number is used only if `name` has no other information."""
    text = re.sub(r"(?<=[a-z])(?=Ep|Iter)", "_", name).lower()
    without_run = _RUN_NUMBER_PATTERN.sub("_", text)
    searches = [(pattern, without_run) for pattern in [*_NUMBER_PATTERNS, _FALLBACK_NUMBER_PATTERN]]
    if not split_words(name) & {"best", "final", "last", "latest"}:
        searches += [(pattern, text) for pattern in _NUMBER_PATTERNS]
    matches = (re.search(*search) for search in searches)
    return next((int(match[1]) for match in matches if match), None)


def parse_epoch(name: str) -> int | None:
    match = re.search(r"(?:epoch[-_=]?|^model_(?=\d+\.t7$))(\d{1,18})(?!\d)", name.lower())
    return int(match[1]) if match else None


def split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
