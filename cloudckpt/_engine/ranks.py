"""The ranks of a job, and the division of files among those that share a disk."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from pathlib import Path

from cloudckpt._distributed.communicator import Communicator, get_world_size
from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._errors import ConfigError


class RankGroup:
    """The ranks that share a run. They connect at first use, as the process group may be created late.

    Every rank must call each operation, and an error on one rank is raised on all.
    """

    def __init__(self, distributed: bool, timeout: float, monitor: LaunchMonitor) -> None:
        self._is_distributed, self._timeout, self._monitor = distributed, timeout, monitor

    @cached_property
    def communicator(self) -> Communicator:
        communicator = Communicator(self._is_distributed, self._timeout)
        if communicator.rank != 0:
            self._monitor.on_event = None
        return communicator

    @property
    def rank(self) -> int:
        return self.communicator.rank

    def require_unchanged_size(self, uri: str) -> None:
        if self._is_distributed and self.communicator.size != get_world_size():
            raise ConfigError(
                f"The Checkpointer of {uri} was first used with {self.communicator.size} rank(s), and now "
                f"there are {get_world_size()}. Call init_process_group before using it."
            )

    def assign_files(self, root: Path, names: list[str]) -> tuple[list[str], list[Path]]:
        """Wait until all ranks have written their files, and assign each to the lowest rank that sees it.

        Return rank 0's `names` of directories in `root`, and this rank's files in those, relative to `root`.
        """
        names = self.communicator.run_on_coordinator("written", lambda: names)
        paths = (path for name in set(names) for path in (root / name).rglob("*") if path.is_file())
        return names, self.deduplicate_items("files", lambda: [path.relative_to(root) for path in paths])

    def deduplicate_items[Item: Hashable](
        self, purpose: str, list_items: Callable[[], Iterable[Item]]
    ) -> list[Item]:
        """Return the items that this rank lists and no lower rank does."""
        with self.communicator.run_collective(purpose) as collective:
            by_rank = list(enumerate(collective.gather(set(list_items()))))
            collective.set_result({item: rank for rank, items in reversed(by_rank) for item in items})
        return [item for item, rank in collective.result.items() if rank == self.rank]
