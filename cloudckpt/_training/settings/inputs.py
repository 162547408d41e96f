"""The inputs in which a user edits a setting: the command line, the environment, sources and config files.

The files are found by name. An audit hook would see each `open`, but it slows every `id` call permanently.
"""

import hashlib
import inspect
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import dropwhile, islice, pairwise
from pathlib import Path

from xxhash import xxh32_hexdigest

from cloudckpt._engine.monitoring import IMPORT_ENVIRONMENT, IMPORT_TIME

# This matches the key of a setting or the name of an environment variable, in snake case.
LAUNCH_KEY = re.compile(
    r"(.*_)?(ids?|pid|jobid|port|host|hostname|nodes?|zone|ip|addr|commit|resumed?|restarts?|attempt|indices"
    r"|devices?|gpus?|cpus?|cuda|memory|workers|threads|world_size|password|secret|(api|access|secret)_key"
    r"|(api|access|auth|hf|hub)_token|(device|gpu|cpu|restart)_(count|name|type)|(run|job|exp|experiment)_name)"
    r"|(local_|global_|node_)?rank|token|timestamp|date|tmpdir|start_(time|step|epoch)|(pod|node)_name"
    r"|pwd|(slurm|kubernetes|torchelastic)_.*"
    r"|best|(best|val|baseline|initial)_(acc|accuracy|loss|score)"  # a metric of the untrained model
)
OUTPUT_KEY = re.compile(r"(.*_)?(out|output|logs?|logging|save|work|run|scratch)(_?dir|_path)?|name|tag")
_LIBRARIES = {"cloudckpt", "torch", "lightning", "pytorch_lightning", "transformers"}
_STDLIB_DIRECTORY = os.path.dirname(os.__file__) + os.sep
_SWEEP_MODULES = {"optuna", "ray.train", "ray.tune", "submitit", "clearml"}  # they fetch or unpickle settings
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env")
_NAMED_SUFFIXES = (".json", ".jsonnet", ".txt", ".py")  # such a file counts only if an input has its name
_MAX_DIRECTORY_ENTRIES, _MAX_TOTAL_ENTRIES, _MAX_FILE_BYTES = 1000, 10_000, 1 << 18


def to_snake_case(key: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-./ ]", "_", str(key)).lower()


def split_variables(texts: Iterable[str]) -> tuple[str, str]:
    """Return the arguments and environment variables that the hash covers, and the remaining ones.

    It omits a variable that the files' `texts` do not name, and a value that a wrapper script may generate.
    """
    names = set(re.findall(r"\w+", "\0".join(texts)))
    arguments = [word for argument in _get_arguments() for word in argument.split("=", 1)]
    hashed, unhashed = [], []
    for option, value in pairwise(["", *arguments]):
        if _may_vary(option, value):
            unhashed.append(f"{option} {value}")
        else:
            hashed.append(value)
    for name, value in sorted(IMPORT_ENVIRONMENT.items()):
        # A job array's task id may select settings.
        if name.endswith("TASK_ID") or not LAUNCH_KEY.fullmatch(name.lower()):
            is_hashed = name in names and (name.endswith("TASK_ID") or not _may_vary(name, value))
            (hashed if is_hashed else unhashed).append(f"{name} {value}")
    return "\0".join(hashed), "\0".join(unhashed)


def _get_arguments() -> list[str]:
    """A script may remove the arguments that it has parsed from `sys.argv`."""
    return list(dropwhile(lambda word: [word] != sys.argv[:1], sys.orig_argv))[1:] or sys.argv[1:]


def _may_vary(option: str, value: str) -> bool:
    """Whether it resembles `--job-id $SLURM_JOB_ID`, `--seed $RANDOM` or `--output out/$(date +%F)`."""
    name = to_snake_case(option).lstrip("_+")
    if LAUNCH_KEY.fullmatch(name) or OUTPUT_KEY.fullmatch(name):
        return bool(re.match(r"(?!-).*\d", value))
    return name.endswith("seed") and value.isdecimal() and len(value) > 2


@cache
def read_files() -> dict[str, str]:
    """Return the text of the user's loaded modules and of their config files, by a hash of the name."""
    sources = dict(_iter_source_paths())
    texts = {name: path.read_text(errors="replace") for name, path in sources.items()}
    text, root = "\0".join([*texts.values(), *_get_arguments()]), sources.get("__main__", Path()).parent
    text += "\0" + split_variables(texts.values())[0]
    words, suffixes = set(re.findall(r"\w+", text)), _CONFIG_SUFFIXES + _NAMED_SUFFIXES
    names = {n for n in re.findall(r"[\w./~-]+", text) if "/" in n.rstrip("/") or n.endswith(suffixes)}
    paths = [base / os.path.expanduser(name) for name in [".", *sorted(names)] for base in (root, Path())]
    paths += [path.parent for path in sources.values()]
    visited, entries_left = set(map(os.path.abspath, sources.values())), _MAX_TOTAL_ENTRIES
    for path in paths:
        if (absolute_path := os.path.abspath(path)) in visited:
            continue
        visited.add(absolute_path)
        with suppress(OSError):
            if entries_left > 0 and path.is_dir():  # it may hold a dataset
                with os.scandir(path) as entries:
                    children = sorted(map(Path, islice(entries, _MAX_DIRECTORY_ENTRIES)))
                entries_left -= len(children)
                for child in children:
                    is_named = words.issuperset(re.findall(r"\w+", child.stem))
                    paths += [child] if is_named or child.name.endswith(_CONFIG_SUFFIXES) else []
                continue
            is_config = path.name.endswith(suffixes) and path.is_file()
            # A newer file is an output of this launch, and may hold its generated values.
            if is_config and path.stat().st_size < _MAX_FILE_BYTES and path.stat().st_mtime < IMPORT_TIME:
                text = texts[os.path.relpath(path, root)] = path.read_text(errors="replace")
                if not path.name.endswith((".json", ".txt")):  # those may list a dataset's files
                    words.update(re.findall(r"\w+", text))
    return {xxh32_hexdigest(os.fsencode(name)): text for name, text in texts.items()}


def _iter_source_paths() -> Iterator[tuple[str, Path]]:
    """An installed package is the user's if it is on the call stack."""
    callers = {str(f.f_globals.get("__package__")).partition(".")[0] for f, _ in traceback.walk_stack(None)}
    for name, module in list(sys.modules.items()):
        path = str(inspect.getattr_static(module, "__file__", ""))  # `getattr` loads a lazy module
        package = name.partition(".")[0]
        is_own = package in callers if "-packages/" in path else not path.startswith(_STDLIB_DIRECTORY)
        is_source = name == "__main__" or (is_own and path.endswith(".py") and package not in _LIBRARIES)
        if is_source and os.path.isfile(path):
            yield name, Path(path)


@cache
def create_record() -> str:
    """Return what a checkpoint stores: the process id, a hash of the inputs, and the files' hashed names."""
    # The processes that `multiprocessing` starts inherit this random key, so a pool counts as one process.
    process_id = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    if is_interactive or "WANDB_SWEEP_ID" in os.environ or _SWEEP_MODULES & sys.modules.keys():
        return process_id  # some inputs cannot be read
    return " ".join([process_id, _hash_inputs(process_id, read_files()), *read_files()])


def is_unchanged(record: str) -> bool:
    """Whether this process has the inputs of `record`. A file that is new since then is an output."""
    process_id, *fields = record.split(" ")
    return bool(fields) and " " in create_record() and _hash_inputs(process_id, fields[1:]) == fields[0]


def _hash_inputs(salt: str, names: Iterable[str]) -> str:
    """An input may hold a weak password, so this is one salted password hash of all inputs together."""
    texts = [read_files().get(name, "") for name in names]
    data = "\0".join([split_variables(texts)[0], *texts]).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", data, salt.encode(), 200_000, 16).hex()
