"""A Lightning callback that saves, keeps the best and resumes. See docs/lightning.md."""

import os
import warnings
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from cloudckpt._api.checkpointer import Checkpointer, get_launch
from cloudckpt._config.check import redirect_output
from cloudckpt._errors import ConfigError
from cloudckpt.integrations._lightning.ckpt_files import CkptFileCache
from cloudckpt.integrations._lightning.fit import FitSession

__all__ = ["CloudCheckpoint"]


def _import_lightning_packages() -> list[ModuleType]:
    """Lightning is published under two names, and a trainer knows only the classes of its own package."""
    packages, failures = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(import_module(name))
        except Exception as error:  # an outdated copy of one must not stop a program that uses the other
            failures.append(f"{name}: {error}")
    if not packages:
        raise ImportError(
            f"Cannot import Lightning ({'; '.join(failures)}). Install the extra from your copy of "
            "cloudckpt's source: pip install '/path/to/cloudckpt[lightning]'"
        )
    return packages


_PACKAGES = _import_lightning_packages()

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Checkpoint as _Checkpoint
else:
    _Checkpoint = type("_Checkpoint", tuple(package.callbacks.Checkpoint for package in _PACKAGES), {})


@cache
def _create_model_checkpoint_type(callback_type: type) -> type:
    bases = (callback_type, *(package.callbacks.ModelCheckpoint for package in _PACKAGES))
    namespace = {"__module__": callback_type.__module__, "__qualname__": callback_type.__qualname__}
    return type(callback_type.__name__, bases, namespace)


class CloudCheckpoint(_Checkpoint):
    """Replaces `ModelCheckpoint`, so that `fit` resumes from a run and saves to it.

    Args:
        checkpointer: The run to resume from and save to.
        dirpath: The local directory for the files that `best_model_path` and `last_model_path` name.

    Raises:
        ConfigError: `checkpointer` is not a Checkpointer, or `dirpath` is a URI.
    """

    def __init__(self, checkpointer: Checkpointer, *, dirpath: str | os.PathLike[str] | None = None) -> None:
        launch = get_launch(checkpointer, "CloudCheckpoint")
        if "://" in str(dirpath):
            raise ConfigError(
                "The dirpath of CloudCheckpoint is a URI. Name a local directory, or leave it out."
            )
        rules = launch.run.rules
        self.dirpath = None if dirpath is None else os.path.realpath(os.path.expanduser(dirpath))
        # Code that treats this as a ModelCheckpoint finds the settings of one that writes no file.
        defaults = _PACKAGES[0].callbacks.ModelCheckpoint(
            monitor=rules.best_metric, mode=rules.best_mode, save_top_k=0
        )
        self.__dict__ = vars(defaults) | vars(self)
        self._open_session, self._file_cache = launch.training_session, CkptFileCache(launch.run)
        self._root_directory = Path()
        self._cleanup = ExitStack()
        self._session: FitSession | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lightning asks only an instance of ModelCheckpoint what ckpt_path="last" means.

        This is no true subclass, because one that a model's `configure_callbacks` returns makes Lightning
        drop the user's own ModelCheckpoint.
        """
        callback_type: type = type(self)
        return _create_model_checkpoint_type(callback_type)

    # The run alone decides these three, so a value that a subclass assigns has no effect.

    @property
    def best_model_path(self) -> str:
        """The path of a local .ckpt file of the best checkpoint, downloaded on demand, or "" without one."""
        return self._file_cache.ensure_file("best", self._get_directory())

    @best_model_path.setter
    def best_model_path(self, _: str) -> None: ...

    @property
    def last_model_path(self) -> str:
        """Like `best_model_path`, for the latest checkpoint."""
        return self._file_cache.ensure_file("latest", self._get_directory())

    @last_model_path.setter
    def last_model_path(self, _: str) -> None: ...

    @property
    def best_model_score(self) -> torch.Tensor | None:
        """The `best_metric` of the run's best checkpoint, or None."""
        return self._file_cache.get_best_score()

    @best_model_score.setter
    def best_model_score(self, _: torch.Tensor | None) -> None: ...

    def _get_directory(self) -> Path:
        return redirect_output(Path(self.dirpath or self._root_directory / "lightning_logs/cloudckpt"))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """For ckpt_path="last". `fit` resumes from the run anyway, and needs no file."""
        if trainer.state.fn != "fit":
            return {self.last_model_path}
        warnings.filterwarnings("ignore", r'\.fit\(ckpt_path="last"\) is set, but there is no last')
        return set()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        if "://" not in trainer.default_root_dir:
            self._root_directory = Path(trainer.default_root_dir)
        package = next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))
        if type(trainer.strategy).save_checkpoint is not package.strategies.Strategy.save_checkpoint:
            raise ConfigError(
                f"{type(trainer.strategy).__name__} writes checkpoints in its own way, which CloudCheckpoint "
                "does not support. Use one device or DDP."
            )
        session = self._cleanup.enter_context(self._open_session())
        self._session = FitSession(session, trainer, package, self._cleanup)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.start_fit()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.start_training()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.end_step(last=True)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.end_fit()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._session = None
        self._cleanup.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._session = None
        self._cleanup.__exit__(type(exception), exception, exception.__traceback__)

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            'CloudCheckpoint cannot be copied or sent to another process. Use strategy="ddp", not '
            '"ddp_spawn", and keep it out of save_hyperparameters().'
        )
