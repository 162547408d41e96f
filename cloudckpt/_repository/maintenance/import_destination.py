"""The run that receives an import. An import is ordered like a launch (rule 14)."""

from msgspec.structs import replace

from cloudckpt._errors import ConfigError, StorageError
from cloudckpt._format.records import RetentionRules, Summary
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.log.stored_backup import get_role, require_backup
from cloudckpt._repository.log.writer import LogWriter, claim_idle_location


class ImportDestination:
    """The run as of the import's start. `latest` is its latest checkpoint, in either location."""

    def __init__(self, catalog: Catalog, *, force: bool) -> None:
        self.location, self._catalog, self._force = catalog.primary, catalog, force
        self._heads = catalog.read_heads()
        self.latest = catalog.find_latest(self._heads)
        self._record = catalog.get_identity_record(self._heads)
        self.writer: LogWriter | None = None

    def claim_run(self) -> LogWriter:
        """Claim the backup, which issues the launch number, and then the primary."""
        self._require_whole_run()
        launch = max(head.highest_launch for head in self._heads.values()) + 1
        run_id, rules = (self._record.run, self._record.rules) if self._record else (None, RetentionRules())
        for location, head in reversed(self._heads.items()):
            writer = claim_idle_location(location, head, run_id, rules, force=self._force, min_launch=launch)
            run_id = writer.last_record.run
        self.writer = writer
        return writer

    def _require_whole_run(self) -> None:
        """Only a write needs both locations: a launch script may repeat a finished import in an outage."""
        require_backup(self._catalog, "a relaunch could discard the import")
        for location in self._catalog.locations:
            if location not in self._heads:
                raise StorageError(f"An import must claim {location.uri}. Try again when that is reachable.")
        record = self._heads[self.location].record
        if record and record.link and get_role(self.location.uri, record.link) == "backup":
            raise ConfigError(
                f"{self.location.uri} is a backup, which may lack the run's newest work. Import into "
                f"{record.link.primary}. If that is gone, `cloudckpt copy` the backup there first."
            )

    def assign_order(self, summary: Summary) -> Summary:
        """Return `summary` with the launch and generation that make it the run's latest."""
        assert self.writer is not None
        generation = max(self.writer.generation, self.latest.generation if self.latest else 0) + 1
        return replace(summary, launch=self.writer.last_record.launch, generation=generation)
