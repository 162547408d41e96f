"""Which checkpoint a launch starts from. The simulation runs this too, so it must not import torch."""

import logging
from dataclasses import dataclass

from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector, LogHeads
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.run_writer import RunWriter
from cloudckpt._repository.transfer.fallback import FallbackSearch

_log = logging.getLogger("cloudckpt")


@dataclass(frozen=True)
class ResumePolicy:
    """Applies the settings `resume`, which is `selector`, and `init_from` to the run in `catalog`."""

    catalog: Catalog
    selector: CheckpointSelector
    init_from: Catalog | None = None

    @property
    def locations(self) -> list[Location]:
        """Every location that a restore may read."""
        return self.catalog.locations + (self.init_from.locations if self.init_from else [])

    @property
    def rollback_target(self) -> str | None:
        """`selector`, if it names an earlier checkpoint. A relaunch must not roll back again."""
        return None if self.selector in ("latest", "finite", "none") else str(self.selector)

    def create_search(
        self, heads: LogHeads, which: CheckpointSelector | None, writer: RunWriter | None
    ) -> FallbackSearch | None:
        """Select the catalog and the checkpoint `which`, or else `selector`. Return None to start fresh."""
        catalog, uri = self.catalog, self.catalog.primary.uri
        latest = catalog.find_latest(heads)
        is_backup_unreachable = catalog.backup is not None and catalog.backup not in heads
        if is_backup_unreachable and writer and writer.is_latest_only_in_backup:
            raise StorageError(
                f"The backup {catalog.locations[1].uri} holds the newest checkpoint, and has stopped "
                "answering. Relaunch once it is back.",
                transient=True,
            )
        if which is None and writer and writer.has_committed:
            which = "latest"  # `resume` applies only to the start of a launch
        if which is None and self.selector == "none":
            if latest:
                _log.warning('resume="none": starting afresh, though %s is at %s.', uri, latest)
            return None
        selector = self.selector if which is None else which
        if which is None:
            latest = catalog.find_last_resumable(heads)
        has_only_mid_step = which is None and latest is None and catalog.find_latest(heads) is not None
        if not (catalog.is_empty(heads) or has_only_mid_step):
            if which is None and selector == "finite":
                # This applies to every launch. If no checkpoint records finiteness, there is no NaN to avoid.
                use_latest = bool(latest and latest.finite is None and not catalog.find_last_finite(heads))
            else:  # an earlier launch may have done the rollback already
                use_latest = which is None and latest is not None and latest.resume == self.rollback_target
            if which is None and (use_latest or selector == "latest"):
                selector = self._skip_nan(catalog, heads)
            skip_mid_step = which is None and selector in ("latest", "finite")
            return FallbackSearch(catalog, selector, heads, skip_mid_step=skip_mid_step)

        catalog.reject_foreign_checkpoints()
        catalog.reject_foreign_directories(heads)
        if origin := self.init_from:
            origin_heads = origin.read_heads()
            if origin.is_empty(origin_heads):
                origin.reject_foreign_checkpoints()
                origin.reject_foreign_directories(origin_heads)
                raise NotFoundError(f"init_from names {origin.primary.uri}, which is empty. Check the URI.")
            if which is None and selector == "latest":
                selector = self._skip_nan(origin, origin_heads)
            return FallbackSearch(origin, selector, origin_heads)
        if selector == "latest" or (which is None and selector in ("best", "finite")):
            return None  # this is the first launch
        return FallbackSearch(catalog, selector, heads)  # it will raise NotFoundError

    def _skip_nan(self, catalog: Catalog, heads: LogHeads) -> CheckpointSelector:
        """Return the selector with which to continue the run: "latest", unless that has diverged."""
        latest = catalog.find_last_resumable(heads)
        finite = catalog.find_last_finite(heads) if latest and latest.has_nan and not latest.stopped else None
        if latest is None or finite is None:
            return "latest"  # a NaN is rejected after the restore
        # A rollback has abandoned the checkpoints before it.
        selector = self.selector if self.rollback_target not in (None, finite.resume) else "finite"
        _log.warning(
            "The parameters of %s hold NaN, so the job resumes from %s. To override, set resume=%d.",
            *(latest, finite if selector == "finite" else f"resume={selector!r}", latest.step),
        )
        return selector

    def reject_silent_restart(self, heads: LogHeads, first_step: int | None) -> None:
        """Validate a job that has not restored. `first_step` is the step of its save, if it is saving."""
        if self.selector == "none":
            return
        latest = self.catalog.find_latest(heads)
        if latest is None:
            self.catalog.reject_foreign_checkpoints()
            if first_step is None:  # a job that is saving may have written such directories itself
                self.catalog.reject_foreign_directories(heads)
        elif first_step is not None and first_step <= latest.step:
            raise ConfigError(
                f"{self.catalog.primary.uri} is at step {latest.step} already, and this job saves step "
                f"{first_step} without having restored. Call restore() first, use another URI, or pass "
                'resume="none" to start over here.'
            )
