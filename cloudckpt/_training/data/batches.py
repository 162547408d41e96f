"""A loader as an endless stream of batches whose position can be saved."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cloudckpt._state.markers import RankLocal
from cloudckpt._state.references import find_arrays
from cloudckpt._state.restore.plan import is_strict_restore
from cloudckpt._training.data.accelerate_loader import PreparedCursor, is_prepared_loader
from cloudckpt._training.data.cursor import LoaderCursor
from cloudckpt._training.data.reader import END_OF_EPOCH
from cloudckpt._training.frames import find_loop_frame

read_observers: list[Callable[[Any, Any], None]] = []


def notify_read_observers(iterator: Any, batch: Any) -> None:
    for observer in read_observers:
        observer(iterator, batch)


class LoaderProxy:
    """Has the length and the public attributes of a loader, for reading and for writing."""

    _loader: Any

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        loader = vars(self).get("_loader")
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(loader, "__dict__"):
            super().__setattr__(name, value)
        elif vars(loader).get(name, self) is not value:  # a DataLoader rejects even its current `dataset`
            setattr(loader, name, value)


class Batches[T](LoaderProxy, RankLocal):
    """An endless iterator over a loader, whose position is saved with the rest of the state.

    `next(batches)` iterates `loader` epoch after epoch, and resumes at the same batch after a restore. The
    constructor draws one seed from torch. After that, loading and training share no random draws. Other
    attributes are those of `loader`, for reading and for writing.

    Args:
        loader: A `DataLoader`, or any iterable that can be iterated repeatedly.

    Raises:
        ConfigError: `loader` is an iterator.
    """

    def __init__(self, loader: Iterable[T]) -> None:
        self._loader = loader
        self._cursor = create_cursor(loader)
        self._read_count = 0
        self._first_batch_lengths: set[tuple[int, ...]] | None = None
        self._first_caller: object = None  # the code and the instruction that took the first batch
        self._has_moved = False  # by a restore since the last batch, which a script may still hold

    @property
    def epoch(self) -> int:
        """The zero-based epoch of the last batch returned."""
        return self._cursor.epoch

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        batch: T
        while (batch := self._cursor.next_batch()) is END_OF_EPOCH:
            self._cursor.advance_epoch()
        if self._first_batch_lengths is None:
            self._first_batch_lengths = {array.shape[:1] for array in find_arrays(batch)}
            self._first_caller = (frame := find_loop_frame()) and (frame.f_code, frame.f_lasti)
        vars(self).update(_read_count=self._read_count + 1, _has_moved=False)
        notify_read_observers(self, batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Get the position in the loader.

        Returns:
            A dict for `load_state_dict`.
        """
        return self._cursor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a saved position.

        Args:
            state: A result of `state_dict`.

        Raises:
            MismatchError: With this batch size or number of ranks, the loader cannot continue the epoch.
        """
        previous_position = self._cursor.epoch, self._cursor.index
        self._cursor.load_state_dict(state, strict=is_strict_restore.get())
        self._has_moved |= (self._cursor.epoch, self._cursor.index) != previous_position


def create_cursor(loader: Iterable[Any]) -> LoaderCursor | PreparedCursor:
    return PreparedCursor(loader) if is_prepared_loader(loader) else LoaderCursor(loader)
