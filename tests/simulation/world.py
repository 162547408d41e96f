"""One schedule: two lines of jobs on one or two disks, beside collectors, readers and operators."""

import math
import random
from contextlib import suppress
from functools import partial

from cloudckpt._config.tuning import Tuning
from cloudckpt._engine.resume_policy import ResumePolicy
from cloudckpt._errors import ConfigError, CorruptionError, FencedError, NotFoundError, StorageError
from cloudckpt._format.manifest import ManifestContent, RankManifest, RankState, StoredShard, StoredTensor
from cloudckpt._format.records import RetentionRules, Summary
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import UploadedCheckpoint
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt._repository.run_writer import RunWriter, write_checkpoint
from cloudckpt._repository.transfer.chunks import Chunk
from cloudckpt._repository.transfer.fallback import read_with_fallback, retry_with_next_copy
from cloudckpt._repository.transfer.rank_manifests import add_reusable_rank_objects, write_rank_manifest
from cloudckpt._repository.transfer.upload import hash_chunks, upload_chunks
from tests.simulation.marker import Annotator
from tests.simulation.operators import Operator
from tests.simulation.outage import PrimaryOutages
from tests.simulation.place import StoredLocation, get_own_sort_key
from tests.simulation.runtime import SimulatedRuntime
from tests.simulation.scheduler import Killed, Process, Scheduler
from tests.simulation.store import MemoryStore, Network, NoBackoffStore

_TUNING = Tuning(concurrency=1)
_BYTES = 16


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(self.random)
        self.runtime = SimulatedRuntime(self.scheduler)
        self.network = Network(self.scheduler)
        self.rules = RetentionRules(keep_last=self.random.choice([1, 1, 2]), best_metric="loss")
        self.primary = self._create_location("primary")
        self.backup = self._create_location("backup") if self.random.random() < 0.6 else None
        # A job may land on either of two disks, which meet only in the backup.
        two_disks = self.backup and self.random.random() < 0.5
        self.other = self._create_location("disk") if two_disks else self.primary
        self.claims_known = {}  # checkpoint id: see `_note_claims_known`
        self.saved = {}  # checkpoint id: its tensors
        self._launches = 0
        self._health = random.Random(f"finite {seed}")
        self._step_boundary = random.Random(f"mid_step {seed}")
        self._layout = random.Random(f"layout {seed}")
        self._has_ranks = self._layout.random() < 0.3
        length = random.Random(f"length {seed}")  # at which these short runs are treated as long ones
        self._index_batch = length.choice([1, 1, 2, Location.index_batch_size])
        self._listing_page = length.choice([1, Location.listing_page_size])
        self.locations = list(dict.fromkeys(filter(None, (self.primary, self.other, self.backup))))
        self._annotator = Annotator(self, seed)
        self._operator = Operator(self, seed, self._annotator)
        self._outages = PrimaryOutages(self, seed)

    def run(self):
        """Raises ViolationError, or whatever the code under test should not have raised."""
        for _ in range(2):
            self._keep_launching(self._job, 3 if self.other is self.primary else 5)
        for location in (self.primary, self.backup or self.primary):
            self._keep_launching(partial(self._collect, location))
        self._keep_launching(self._read)
        if self._annotator.is_active:
            self._keep_launching(self._annotator.work, 4)
        if self._operator.is_active:
            self._keep_launching(self._operator.operate, 2)
        self.scheduler.run()
        self.network.disable_faults()
        self._operator.run_before_last_job()  # while the disks still diverge
        self.scheduler.spawn(self._process("recovering job"), self._outages.check_recovery)
        self.scheduler.run()
        self.scheduler.spawn(self._process("last job"), self._converge)
        self.scheduler.run()
        self._operator.run_after_last_job()

    def _job(self):
        primary = self.random.choice([self.primary, self.other])
        catalog, process = self.catalog(primary, self.backup, trainer=True), self.scheduler.current.process
        if self.backup and self.random.random() < 0.2:
            process.cut_off = self.backup.name, self.scheduler.pauses + self.random.randrange(300)
        self._outages.schedule_outage(primary)
        claims_first = self.random.random() < 0.3  # as `loop` does
        try:
            job = self._claim(catalog, None) if claims_first else None
            safe = self.backup.commits[-1:] if self.backup else []
            heads = self._heads(catalog)
            if safe and catalog.backup in heads:
                self._require_not_behind(catalog.find_latest(heads), safe[0], primary)
            seen = [
                location
                for location in (primary, self.backup)
                if location and location.name in {r.uri for r in heads}
            ]
            process.claims_at_restore = (
                {} if job else {location.name: len(location.claims) for location in seen}
            )
            state = self._restore(catalog, heads, job)
            job = job or self._claim(catalog, heads)
            for _ in range(self.random.randint(0, 4)):
                with suppress(StorageError):
                    self._outages.save_with_failover(job, primary, state)
            self._end(job, process, primary)
        except FencedError:
            rivals = {*primary.claims, *(self.backup.claims if self.backup else ())} - {process}
            primary.require(rivals, "a lone writer is never fenced")
        except ConfigError as error:
            primary.require(self._diverged(error), str(error))
        except NotFoundError as error:
            primary.require("only in the backup" in str(error), str(error))

    def _end(self, job, process, primary):
        """A job is killed with unreplicated saves, or is preempted in its last wait, or ends normally."""
        if self.other is not self.primary and self.random.random() < 0.5:
            process.dead = True
            raise Killed
        if self.random.random() < 0.4:
            process.preempted_at = self.scheduler.pauses + self.random.randrange(60)
        job.wait()
        if self.backup and job.has_committed:
            primary.require(job.last_record.latest_commit, "a job's target has its latest checkpoint")
            own = job.last_record.latest_commit.summary
            is_backed_up = any(
                get_own_sort_key(commit) >= own.sort_key for commit in self.backup.commits[-1:]
            )
            primary.require(is_backed_up, "a job that has waited has its latest backed up")

    def _require_not_behind(self, latest, safe, disk):
        """`safe` was the backup's latest. The run's latest must come from a job that can have seen it."""
        replicated_at = self.backup.claims_at_replication[safe["summary"]["id"]]
        known = max(self.claims_known[latest.id], self.backup.claims_at_replication.get(latest.id, 0))
        is_built_on_it = safe["summary"]["id"] in _ids(disk.commits)
        self.backup.require(
            known >= replicated_at or is_built_on_it, "a stale disk never beats a later launch"
        )

    def _note_claims_known(self, checkpoint, location):
        """How many claims of the backup the job that saves this can have heard of, at most."""
        process = self.scheduler.current.process
        own = [n for n, claimant in enumerate(self.backup.launches.values(), 1) if claimant is process]
        inherited = [self.claims_known[earlier] for earlier in _ids(location.commits[-1:])]
        self.claims_known[checkpoint] = max([process.claims_read, *own, *inherited])

    def _heads(self, catalog):
        heads = catalog.read_heads()
        if catalog.backup in heads:
            self.scheduler.current.process.claims_read = len(self.backup.launches)
        return heads

    def _claim(self, catalog, restored):
        preemption = _PreemptionStatus(self.scheduler)

        def claim():
            options = {"restored": restored, "rolls_back": False, **self._outages.create_writer_options()}
            return RunWriter(catalog, self._heads(catalog), self.rules, preemption, **options)

        with suppress(StorageError):  # the user tries once more
            return claim()
        return claim()

    def _restore(self, catalog, heads, job=None):
        """Select and fall back as `RestoreExecutor` does, without its collectives."""
        selector = "latest" if catalog.is_empty(heads) else self.random.choice(["latest", "latest", "best"])
        if search := ResumePolicy(catalog, selector).create_search(heads, None, job):
            return dict(self.saved[retry_with_next_copy(search.open_next_copy, self._verify_content)])
        return {name: self.random.randbytes(_BYTES) for name in "abcd"}

    def _save(self, job, run, location, state):
        if self.saved and self.random.random() < 0.3:  # back to bytes that may have been pruned since
            state.update(self.random.choice([*self.saved.values()][-4:]))
        for name in self.random.sample(sorted(state), self.random.randint(0, 2)):
            state[name] = self.random.randbytes(_BYTES)
        count, loss = len(self.saved), self.random.random()
        summary = Summary(
            id=self.runtime.generate_id(),
            step=count,
            generation=1,
            created=count,
            metrics={"loss": loss},
            finite=self._health.choice([True, True, True, False, False, None]),
            mid_step=self._step_boundary.random() < 0.25,
        )
        self.saved[summary.id] = dict(state)
        chunks = {name: Chunk(_BYTES, memoryview(data)) for name, data in state.items()}
        hash_chunks([*chunks.values()], 1)
        tensors = {
            n: StoredTensor("uint8", (_BYTES,), [StoredShard((0,), (_BYTES,), [c.hash])])
            for n, c in chunks.items()
        }
        # In these runs, most saves leave a tensor to the rank manifest of each of two ranks.
        per_rank = self._layout.choice(["cd", "cd", "cd", "dc", "ac", ""]) if self._has_ranks else ""

        def upload(transaction):
            rank_refs = [
                _store_rank_manifest(run, transaction, rank, {name: tensors.pop(name)}, chunks.pop(name))
                for rank, name in enumerate(per_rank)
            ]
            objects = upload_chunks(run, transaction, [*chunks.values()], may_change=False)
            if self.backup:
                self._note_claims_known(summary.id, location)
            return UploadedCheckpoint(summary, ManifestContent(None, tensors), objects, rank_refs)

        try:
            write_checkpoint(job, upload)
        except FencedError:
            location.require(
                summary.id not in _ids(location.commits), "a save that was fenced is not committed"
            )
            raise
        location.require(summary.id in _ids(location.commits), "a save that returned is committed")

    def _collect(self, location):
        collector = GarbageCollector(self._open_location(location))
        for _ in range(2):
            plan = collector.plan_deletions()
            location.require(
                not plan.blocked_reason, f"a race is not taken for corruption: {plan.blocked_reason}"
            )
            self.scheduler.pause(stall=self.random.randrange(60))
            collector.execute_plan(plan)

    def _read(self):
        which, before = self.random.choice(["latest", "latest", "best"]), _ids(self.primary.commits)
        try:
            found = self._load(self.catalog(self.primary, None), which)
        except NotFoundError as error:
            self.primary.require(not before or "only in the backup" in str(error), "a used run is not empty")
            return
        self.primary.require(found in _ids(self.primary.commits), "only what is committed is read")
        self.primary.require(which == "best" or found not in before[:-1], "latest is the last commit")

    def _load(self, catalog, which):
        return read_with_fallback(catalog, which, self._verify_content)

    def _verify_content(self, reader):
        """Read the whole checkpoint, and return its id."""
        list(reader.manifest.content.ranks)  # reads the rank manifests
        tensors, destinations = reader.manifest.content.tensors, {}
        state = {name: bytearray(_BYTES) for name in tensors}
        for name, tensor in tensors.items():
            destinations.setdefault(tensor.shards[0].chunks[0], []).append(memoryview(state[name]))
        reader.fetch_chunks(destinations)
        self.primary.require(state == self.saved[reader.commit.summary.id], "a checkpoint restores exactly")
        return reader.commit.summary.id

    def _converge(self):
        """Every late request has arrived. One undisturbed job must now leave no garbage anywhere."""
        catalog, backup = self.catalog(self.primary, self.backup, trainer=True), self.backup
        try:
            heads = catalog.read_heads()
        except ConfigError as error:
            self.primary.require(self._diverged(error), str(error))
            catalog, backup = self.catalog(self.primary, None, trainer=True), None
            heads = catalog.read_heads()
        state = self._restore(catalog, heads)
        job = self._claim(catalog, heads)
        self._save(job, catalog.primary, self.primary, state)
        for _ in range(2):  # a tagged copy that was tombstoned in the backup is sent again once it is gone
            job.wait()
        locations = [location for location in (self.primary, backup) if location]
        self._annotator.check_converged(locations)
        history = catalog.list_summaries(catalog.read_heads())
        for location in locations:
            alone = self.catalog(location, None)
            listed = [summary.id for summary in alone.list_summaries(alone.read_heads())]
            location.require(listed == _ids(location.listed()), "checkpoints are listed in commit order")
            in_run = [summary.id for summary in history if summary.id in listed]
            location.require(listed == in_run, "a location orders its checkpoints as the run does")
            location.require(
                [self._load(alone, name) for name in listed] == listed, "an id names its checkpoint"
            )
            garbage = location.garbage(history)
            location.require(not garbage, f"no garbage is left: {garbage}")
            location.check_index(self._index_batch)
        if backup:
            held = _ids(backup.listed())
            for disk in (self.primary, self.other):
                shared = [name for name in _ids(disk.commits) if name in held]
                backup.require(shared == sorted(shared, key=held.index), "it keeps each disk's order")
            backup.require(_ids(backup.commits[-1:]) == _ids(self.primary.commits[-1:]), "it has the latest")
            kept = {summary.id for summary in self._kept(history)}
            backup.require(kept <= set(held), "it has all that the rules keep of the run")

    def _kept(self, history):
        best = min(history, key=lambda summary: summary.metrics["loss"])
        resumable = [summary for summary in history if not summary.mid_step]
        finite = [summary for summary in resumable if summary.finite]
        not_nan = [summary for summary in resumable if summary.finite is not False]
        return [*history[-self.rules.keep_last :], best, *finite[-1:], *not_nan[-1:], *resumable[-1:]]

    def _diverged(self, error):
        """Two machines that both began afresh on disks of their own made two runs."""
        return self.other is not self.primary and "different run" in str(error)

    def _keep_launching(self, work, most=3):
        def launch():
            for _ in range(self.random.randint(1, most)):
                self.scheduler.pause(stall=self.random.randrange(150))
                process, ended = self._process(getattr(work, "func", work).__name__.strip("_")), []
                self.scheduler.spawn(process, partial(attempt, ended))
                self.scheduler.wait_until(ended.__len__)

        def attempt(ended):
            try:
                with suppress(StorageError):
                    work()
            except CorruptionError as error:
                self.primary.require(False, f"nothing is ever found corrupted: {error}")
            finally:
                ended.append(True)

        self.scheduler.spawn(Process("launcher"), launch)

    def _process(self, kind):
        self._launches += 1
        process = Process(f"{kind} {self._launches}")
        process.claims_at_restore, process.preempted_at, process.claims_read = {}, math.inf, 0
        return process

    def _create_location(self, name):
        return StoredLocation(name, self.rules.keep_last, self.scheduler.fail)

    def _open_location(self, stored):
        adapter = MemoryStore(stored, self.network, self.scheduler.current.process)
        location = Location(NoBackoffStore(adapter, stored.name, 0), _TUNING, self.runtime)
        location.index_batch_size, location.listing_page_size = self._index_batch, self._listing_page
        return location

    def catalog(self, primary, backup, trainer=False):
        return _Catalog(self._open_location(primary), backup and self._open_location(backup), trainer=trainer)


class _Catalog(Catalog):
    def reject_foreign_checkpoints(self):
        """No schedule stores another tool's files, so these listings would only make races rarer."""

    def reject_foreign_directories(self, heads):
        """As above."""


class _PreemptionStatus:
    def __init__(self, scheduler):
        self._scheduler, self._process = scheduler, scheduler.current.process

    @property
    def is_requested(self):
        return self._scheduler.pauses >= self._process.preempted_at

    def get_retry_limit(self):
        return 1 if self.is_requested else math.inf


def _store_rank_manifest(run, transaction, rank, tensors, chunk):
    objects = upload_chunks(run, add_reusable_rank_objects(run, transaction, rank), [chunk], may_change=False)
    return write_rank_manifest(
        run, transaction.sequence_number, 0, RankManifest(RankState(), tensors, objects), []
    )


def _ids(commits):
    return [commit["summary"]["id"] for commit in commits]
