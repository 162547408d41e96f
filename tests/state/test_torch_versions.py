"""A torch that lacks a private name loses one feature, and checkpoints move between versions of torch."""

import ast
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import cloudckpt
from tests.state.support import Holder, exact, restore, save


def needs(feature, name):
    version = re.escape(torch.__version__)
    return pytest.raises(cloudckpt.ConfigError, match=rf"{feature} needs .*{name}`.*{version}.*Upgrade")


def assert_the_rest_works(uri):
    model = nn.Linear(2, 2)
    save(uri, {"model": model}, step=9)
    assert exact(restore(uri, {"model": nn.Linear(2, 2)})["model"].state_dict()) == exact(model.state_dict())


def test_without_the_parts_of_a_sparse_tensor(uri, monkeypatch):
    def missing(_):
        raise AttributeError

    monkeypatch.setattr(torch.Tensor, "_indices", property(missing))  # a C class's method cannot be deleted
    with needs("sparse COO tensor", "_indices"):
        save(uri, {"sparse": torch.eye(2).to_sparse()})
    assert_the_rest_works(uri)


def test_without_the_class_of_compiled_modules(uri, monkeypatch):
    compiled = torch.compile(nn.Linear(2, 2), backend="eager")
    monkeypatch.delattr("torch._dynamo.eval_frame.OptimizedModule")
    with needs("compiled module", "OptimizedModule"):
        save(uri, {"model": compiled})
    assert_the_rest_works(uri)


def test_without_an_optimizers_hooks(uri):
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    del optimizer._optimizer_load_state_dict_post_hooks
    save(uri, {"optimizer": optimizer})
    with needs("Restoring an optimizer", "post_hooks"):
        restore(uri, {"optimizer": optimizer})
    assert_the_rest_works(uri)


def test_without_a_loaders_iterator():
    persistent, plain = DataLoader(range(2), num_workers=1, persistent_workers=True), DataLoader(range(2))
    del persistent._iterator, plain._iterator
    with needs("persistent_workers", "_iterator"):
        cloudckpt.Batches(persistent)
    assert next(cloudckpt.Batches(plain)) == 0


PREEMPTED = """
import logging, signal, sys, torch
logging.basicConfig()
del torch.utils.data.{}
import cloudckpt, cloudckpt.compat, cloudckpt.integrations.dcp
for step in cloudckpt.Checkpointer(sys.argv[1]).loop({{}}, 9):
    signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize(
    "name",
    [
        "_utils.signal_handling._set_SIGCHLD_handler",
        "dataloader._MultiProcessingDataLoaderIter._try_get_data",
    ],
)
def test_without_the_watch_on_workers_it_imports_warns_and_saves_on_preemption(uri, name):
    job = subprocess.run([sys.executable, "-c", PREEMPTED.format(name), uri], capture_output=True, text=True)
    assert job.returncode == 128 + signal.SIGTERM, job.stderr
    assert re.search(rf"WARNING.*DataLoader's workers needs .*{name}", job.stderr)
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)] == [1]


def test_a_scheduler_state_saved_by_an_older_torch_is_restored(uri):
    live = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(nn.Linear(2, 2).parameters()))
    saved = live.state_dict() | {"last_epoch": 7, "verbose": False}
    del saved["default_min_lr"]
    save(uri, {"scheduler": Holder(**saved)})
    assert restore(uri, {"scheduler": live})["scheduler"].last_epoch == 7


PACKAGE = Path(cloudckpt.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Keys and attributes of state dicts. They are data: every file that torch.save has written holds them.
STATE_DICT_NAMES = {"_metadata", "_extra_state", "_last_lr", "_growth_tracker", "_iterator_finished"}
# These are public, despite the underscore.
STANDARD_LIBRARY = {
    "_asdict",
    "_fields",
    "_field_defaults",
    "_getframe",
    "_make",
    "_replace",
    "_name_",
    "_value_",
    "_exit",
    "_inheriting",
}
# These use private names of Lightning, Transformers, multiprocessing and pickle, or of old pickles.
WITH_OTHER_PRIVATE_NAMES = (
    "integrations/lightning.py",
    "integrations/_lightning/",
    "integrations/transformers.py",
    "_tools/importers/",
    "_training/preemption/worker_signals.py",
)


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_names(tree, own, from_any_library):
    """Those reached through `torch`, and with `from_any_library` all that are not in `own`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute():
                paths = [ast.unparse(node)]
            case ast.Constant(str(text)) if from_any_library and re.fullmatch(r"[\w.]+", text):
                paths = [text]
            case _:
                continue
        for root, *rest in (path.split(".") for path in paths):
            if root in ("torch", "nn", "dist"):
                yield from filter(PRIVATE.fullmatch, rest)
            elif from_any_library and isinstance(node, ast.Attribute | ast.Constant):
                yield from {name for name in [root, *rest][-1:] if PRIVATE.fullmatch(name)} - own


def test_only_one_module_uses_the_private_names_of_torch():
    files = sorted(PACKAGE.rglob("*.py"))
    trees = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text()) for file in files}
    own = STATE_DICT_NAMES | STANDARD_LIBRARY | {file.stem for file in files}
    own |= {name for tree in trees.values() for name in defined_in(tree)}
    found = {
        file: set(private_names(tree, own, not file.startswith(WITH_OTHER_PRIVATE_NAMES)))
        for file, tree in trees.items()
        if not file.startswith(
            ("stores/", "_repository/", "_format/", "_config/")
        )  # the import rules keep torch out of these
    }
    assert {"_local_tensor", "_rank_map"} <= found.pop("_device/torch_compat.py")
    assert not {file: names for file, names in found.items() if names}, (
        "move these to _device/torch_compat.py"
    )


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils.data._utils import worker",
        "from torch.nn.modules.module import _addindent",
        "torch._C.Generator",
        "tensor.grad._version",
        "getattr(tensor, '_version')",
        "sys.modules.get('torch._dynamo.eval_frame')",
    ],
)
def test_each_way_to_a_private_name_is_noticed(line):
    assert list(private_names(ast.parse(line), set(), from_any_library=True))
