"""Marker classes that control how a value in the state is saved and restored."""

import os
from pathlib import Path


class PerRank[T]:
    """A value that each rank saves and restores separately, so it may differ between ranks.

    A restore may replace `value`, so read it again afterwards. If several ranks saved, `cloudckpt.load`
    returns a list of their values.

    Args:
        value: This rank's value.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class RankLocal:
    """Base class of stateful objects that are saved per rank without a `PerRank` wrapper."""


class Folder:
    """The files under a local directory, streamed and verified like tensors.

    A restore writes the saved files under `path`, and keeps a copy of each file that it replaces. It does not
    modify other files there, or anything that a symlink leads to outside `path`.

    Args:
        path: The local directory.
    """

    _keeps_backups = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __repr__(self) -> str:
        return f"Folder({str(self.path)!r})"
