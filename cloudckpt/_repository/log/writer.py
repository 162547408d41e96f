"""Writing the log of one location: the claim and the commits."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from cloudckpt._errors import (
    CheckpointError,
    ConfigError,
    CorruptionError,
    FencedError,
    Interrupted,
    NotFoundError,
    StorageError,
    StoreFullError,
)
from cloudckpt._format import keys
from cloudckpt._format.envelope import FORMAT_VERSION, encode_envelope
from cloudckpt._format.manifest import (
    DataObject,
    Manifest,
    ManifestContent,
    RankManifestRef,
    finalize_manifest,
    strip_object_sizes,
    validate_encoded_size,
)
from cloudckpt._format.records import BackupLink, Claimant, Commit, LogRecord, RetentionRules, Summary
from cloudckpt._repository.log import full_disk
from cloudckpt._repository.log.deletion_detection import confirm_commit
from cloudckpt._repository.log.location import Location, LogHead

_log = logging.getLogger("cloudckpt")
type _DataReferences = tuple[list[DataObject], list[RankManifestRef]]  # a manifest's references to its data


@dataclass(frozen=True)
class WriteTransaction:
    """Everything that a process needs to store the data of one save."""

    sequence_number: int
    previous_objects: list[DataObject]  # of the latest commit; only these may be reused (rule 5)
    unusable_keys: frozenset[str]  # objects that are too old, or were seen corrupted
    rank_refs: Sequence[RankManifestRef] = ()  # of the latest commit; a rank may also reuse the data of one
    reuse_cutoff_time: float = 0  # an object that was created by then is too old


class UploadedCheckpoint(NamedTuple):
    """A checkpoint whose data is stored. Several processes may each name some chunks of one object."""

    summary: Summary
    content: ManifestContent
    objects: Iterable[DataObject]  # they hold every chunk of `content`
    rank_refs: Sequence[RankManifestRef] = ()


class LogWriter:
    """The only writer of a location, from its claim until another writer claims the location."""

    def __init__(
        self,
        location: Location,
        head: LogHead,
        run_id: str | None,
        rules: RetentionRules,
        restored_at: int | None,
        *,
        trainer: bool = True,
        has_backup: bool = False,
        backup_of: LogRecord | None = None,
        backup_best: Summary | None = None,
        claimant: Claimant | None = None,
        link: BackupLink | None = None,
        min_launch: int = 0,
    ) -> None:
        """Claim the sequence number after `head`. `restored_at` is the head that the state was restored at.

        Without a `run_id`, the run keeps its id, or gets a new one. A `trainer` takes a launch number, unless
        the location `has_backup`. It exceeds any seen here, and that of `backup_of`, the primary's claim.
        The claim records a launch number of at least `min_launch`.
        """
        numbers_launch = trainer and not has_backup
        if backup_of:
            link, min_launch = link or backup_of.link, backup_of.launch
        self.location = location
        self._is_backup = backup_of is not None
        # A commit whose outcome is unknown, and the references of the latest commit once it succeeds.
        self._pending_commit: tuple[LogRecord, _DataReferences | None] | None = None
        self._latest_references: _DataReferences | None = None
        while True:
            last = head.record
            is_foreign = last and last.nonce not in location.own_claim_nonces and not last.is_run_id_only
            if last and is_foreign and restored_at is not None and last.claim > restored_at:
                raise make_fenced_error(location)
            if last and head.latest_commit and run_id and last.run != run_id:
                raise ConfigError(
                    f"{location.uri} holds a different run ({last.run}). Use an empty location."
                )
            self.last_record = LogRecord(
                version=FORMAT_VERSION,
                run=run_id or (last.run if last else location.runtime.generate_id()),
                sequence_number=head.sequence_number + 1,
                claim=head.sequence_number + 1,
                launch=max(head.highest_launch, min_launch) + numbers_launch,
                nonce=location.runtime.generate_id(),
                latest_commit=head.latest_commit,
                rules=rules,
                trained=trainer or bool(last and last.trained),
                claimant=claimant,
                guessed=not head.is_intact or bool(last and last.guessed),
                backup_best=backup_best,
                link=link,
            )
            location.own_claim_nonces.add(self.last_record.nonce)
            if self._append_claim(self.last_record):
                break
            head = location.read_head()
        if self._store_allows_overwrite():
            _log.warning(
                "%s has no create-if-absent, so fencing is off: never run two jobs on it at once.",
                location.uri,
            )

    @property
    def latest_commit(self) -> Commit | None:
        return self.last_record.latest_commit

    @property
    def head(self) -> LogHead:
        """The head as this writer has left it, without a listing of manifests."""
        return LogHead.from_record(self.last_record)

    @property
    def generation(self) -> int:
        return self.latest_commit.summary.generation if self.latest_commit else 0

    @property
    def highest_generation(self) -> int:
        """Like `generation`, but it includes a pending commit, which may take effect at any later time."""
        pending = self._pending_commit  # read first, since another thread may be resolving it
        commit = pending[0].latest_commit if pending else None
        return commit.summary.generation if commit else self.generation

    @property
    def has_committed(self) -> bool:
        return self.last_record.sequence_number > self.last_record.claim

    @contextmanager
    def begin_transaction(self) -> Iterator[WriteTransaction]:
        """Begin a save. The caller stores its data under the transaction, and then calls `commit`."""
        self.resolve_pending_commit()
        previous, refs = self._get_reusable_data()
        cutoff_time = self.location.runtime.now() - self.location.tuning.reuse_for
        expired = (data.key for data in previous if data.created <= cutoff_time)
        unusable = frozenset(self.location.corrupted_keys).union(expired)
        sequence_number = self.last_record.sequence_number + 1
        try:
            yield WriteTransaction(sequence_number, previous, unusable, strip_object_sizes(refs), cutoff_time)
        except Exception as error:
            if self._pending_commit is not None or self.last_record.sequence_number == sequence_number:
                raise  # the save is committed, or may yet be
            # The new writer's collector aborts a stale writer's uploads. Report the takeover, not the abort.
            if isinstance(error, StorageError) and self._is_fenced():
                raise make_fenced_error(self.location) from error
            if not (isinstance(error, Interrupted) or (isinstance(error, StorageError) and error.transient)):
                self._delete_uncommitted_data(sequence_number)
            raise

    def commit(self, uploaded: UploadedCheckpoint, *, older: bool = False, min_launch: int = 0) -> Commit:
        """Commit the checkpoint as the latest or, if it is `older`, add it behind the latest (rule 9).

        A copy passes the effective launch of its original as `min_launch`.
        """
        sequence_number, parent = self.last_record.sequence_number + 1, self.latest_commit
        manifest = Manifest(
            version=FORMAT_VERSION,
            run=self.last_record.run,
            sequence_number=sequence_number,
            parent=parent.summary.id if parent else None,
            summary=uploaded.summary,
            content=uploaded.content,
            objects=list(uploaded.objects),
            rank_refs=list(uploaded.rank_refs),
        )
        finalize_manifest(manifest)
        replicated_by = self.last_record.launch if self._is_backup and not older else 0
        commit = Commit(self._create_manifest(manifest), manifest.summary, replicated_by)
        commit = commit.with_min_launch(min_launch)
        nonce = self.location.runtime.generate_id()
        record = replace(self.last_record, sequence_number=sequence_number, nonce=nonce)
        if older:
            self._pending_commit = replace(record, added=commit), self._latest_references
        else:
            commit = commit.with_min_launch(parent.effective_launch if parent else 0)  # it is built on that
            launch = max(record.launch, commit.effective_launch)
            record = replace(record, latest_commit=commit, added=None, launch=launch, guessed=False)
            self._pending_commit = record, (manifest.objects, manifest.rank_refs)
        self.resolve_pending_commit()
        return commit

    def resolve_pending_commit(self) -> None:
        """Send the commit whose outcome is unknown, if there is one (rule 4)."""
        if self._pending_commit is not None:
            record, stored = self._pending_commit
            if not self._append_record(record):
                raise make_fenced_error(self.location)  # it stays pending, so every later save fails here too
            confirm_commit(self.location, self.last_record, record)
            self.last_record, self._latest_references, self._pending_commit = record, stored, None

    def _append_claim(self, record: LogRecord) -> bool:
        """Like `_append_record`, but it also works on a disk that a killed save has filled completely."""
        with suppress(StoreFullError):
            return self._append_record(record)
        # Aborting is always safe: a running job's save would only fail.
        self.location.store.abort_uploads(lambda key: keys.is_at_or_before(key, record.sequence_number))
        try:
            return self._append_record(record)
        except StoreFullError:
            if not (uncommitted_keys := full_disk.find_uncommitted_keys(self.location, record)):
                raise
        return full_disk.claim_by_deleting(self.location, record, uncommitted_keys)

    def _append_record(self, record: LogRecord) -> bool:
        """Return whether the log holds `record`, written by this call or by one whose reply was lost."""
        key, data = keys.format_record_key(record.sequence_number), encode_envelope(record)

        def attempt() -> bool:
            failure = StorageError(
                f"{self.location.uri}/{key} can be neither created nor read. Try again later.", transient=True
            )
            try:
                if self.location.store.adapter.create(key, data):
                    return True
            except StorageError as error:
                if error.transient:
                    raise
                failure = error  # an existing record may also cause a permission error
            try:
                return self.location.read_record(record.sequence_number).nonce == record.nonce
            except CorruptionError:
                return False
            except NotFoundError:
                raise failure from None

        return self.location.store.call_with_retry(attempt)

    def _store_allows_overwrite(self) -> bool:
        """Whether the store lacks create-if-absent, which shows when the claim can be created twice."""
        key = keys.format_record_key(self.last_record.sequence_number)
        try:
            return self.location.store.create(key, encode_envelope(self.last_record))
        except StorageError as error:
            if error.transient:
                raise
            _log.debug("The store refuses to overwrite: %s", error)
            return False

    def _create_manifest(self, manifest: Manifest) -> str:
        data = encode_envelope(manifest)
        validate_encoded_size(len(data), manifest.content, manifest.summary.step, manifest.rank_refs)

        def attempt() -> str:
            # Each attempt uses a new key. A request that timed out may arrive after the checkpoint has been
            # pruned, and under the committed key it would recreate a manifest without its data.
            key = keys.format_manifest_key(manifest.sequence_number, self.location.runtime.generate_id())
            if not self.location.store.adapter.create(key, data):
                raise StorageError(f"{self.location.uri}/{key} exists already. Try again.", transient=True)
            return key

        return self.location.store.call_with_retry(attempt)

    def _get_reusable_data(self) -> _DataReferences:
        commit = self.latest_commit
        if self._latest_references is None and commit and not self.last_record.guessed:
            try:
                manifest = self.location.read_manifest(commit.manifest, commit.summary.id)
                self._latest_references = manifest.objects, manifest.rank_refs
            except (NotFoundError, CorruptionError) as error:
                _log.info("Uploading everything afresh: %s", error)
        return self._latest_references or ([], [])

    def _delete_uncommitted_data(self, number: int) -> None:
        """Delete a failed save's data now. A garbage collection must wait for a commit, which needs space."""
        store, prefix = self.location.store.adapter, keys.DATA_PREFIX
        try:
            stored = (key for key, _ in store.list(prefix))
            store.delete([key for key in stored if keys.parse_sequence_number(key, prefix) == number])
        except StorageError as error:
            _log.debug("The data of a failed save stays until the next commit: %s", error)

    def _is_fenced(self) -> bool:
        store, key = self.location.store, keys.format_record_key(self.last_record.sequence_number + 1)
        try:
            store.call_once(lambda: store.adapter.read(key).close())
        except CheckpointError:
            return False  # absent, or the store is unreachable: the save's own error is raised
        return True


def claim_idle_location(
    location: Location,
    head: LogHead,
    run_id: str | None,
    rules: RetentionRules,
    *,
    force: bool,
    min_launch: int,
) -> LogWriter:
    """Claim `location` for a copy or an import, which must not fence a job by accident."""
    last = head.record
    if last and last.trained and not force:
        raise ConfigError(
            f"A training job has written to {location.uri}, and writing there would stop that job if it "
            "still runs. Use an empty location, or pass --force."
        )
    best, link = (last.backup_best, last.link) if last else (None, None)
    # `restored_at` keeps this from fencing a job that has begun since `head` was read.
    return LogWriter(
        location,
        head,
        run_id,
        rules,
        head.sequence_number,
        trainer=False,
        backup_best=best,
        link=link,
        min_launch=min_launch,
    )


def make_empty_claim(location: Location, run_id: str, sequence_number: int) -> LogRecord:
    """Return a claim without a latest commit or a writer."""
    return LogRecord(
        version=FORMAT_VERSION,
        run=run_id,
        sequence_number=sequence_number,
        claim=sequence_number,
        nonce=location.runtime.generate_id(),
        latest_commit=None,
        rules=RetentionRules(),
        trained=False,
    )


def make_fenced_error(location: Location) -> FencedError:
    return FencedError(
        f"Another writer has taken over {location.uri}, so this one saves nothing more. "
        "Let this job end; give separate jobs separate URIs."
    )
