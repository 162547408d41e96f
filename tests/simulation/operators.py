"""An operator who runs `copy`, `rm`, `import`, `annotate`, `prune` and `verify`, and what each promises."""

import random
from contextlib import suppress
from functools import partial

from cloudckpt._config.tuning import Tuning
from cloudckpt._errors import ConfigError, FencedError, NotFoundError, StorageError
from cloudckpt._format.records import RetentionRules
from cloudckpt._repository.log import stored_backup
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import LogWriter
from cloudckpt._repository.maintenance import copy, removal, tagging
from cloudckpt._repository.maintenance.import_destination import ImportDestination
from cloudckpt._tools.verify import verify_run
from tests.simulation.store import MemoryStore, NoBackoffStore

_REFUSALS = (ConfigError, FencedError, NotFoundError)
_WAIT_PAUSES = 600  # for a state in which a command has something to do


class Operator:
    """Repeats one kind of command beside the jobs. It may run another after they end."""

    def __init__(self, world, seed, annotator):
        self._world, self._random = world, random.Random(f"operator {seed}")
        self._may_override = not annotator.is_active  # whose tags and scores must otherwise hold
        commands = [self._copy_to_empty, self._remove_checkpoint, self._import, self._verify]
        commands += [self._demote_best] * 3 * self._may_override
        commands += [self._copy_between_disks] * 4 * (world.other is not world.primary)
        self._commands, self._command = commands, self._random.choice(commands)
        self.is_active = self._random.random() < 0.4
        self._idle_commands = [self._move_location] if world.backup else []
        self._idle_commands += [self._merge_disks] if world.other is not world.primary else []
        self._idle_command = self._random.choice([*self._idle_commands, *[None] * 5])
        self._last_command = self._random.choice([self._repair, self._remove_run, *[None] * 18])
        self._demoted = {}  # checkpoint id: its loss, and the locations that held it at the annotation

    def select_command(self, name):
        """Run this command whatever the seed. Return False if the schedule cannot have it."""
        command = getattr(self, f"_{name}")
        if command in self._commands:
            self._command, self.is_active = command, True
        elif command in self._idle_commands:
            self._idle_command, self.is_active = command, False
        elif command in (self._repair, self._remove_run):
            self._last_command, self.is_active = command, False
        else:
            return False
        return True

    def operate(self):
        self._wait_until(lambda: self._world.primary.commits)
        with suppress(*_REFUSALS):
            self._command()

    def run_before_last_job(self):
        if self._idle_command:
            self._run_alone(self._idle_command)

    def run_after_last_job(self):
        if self._demoted:
            self._run_alone(self._check_demotions)
        if self._last_command:
            self._run_alone(self._last_command)

    def _copy_to_empty(self):
        world, source = self._world, self._choose_location()
        destination, before = world._create_location("copy"), source.commits[-1:]
        catalog = self._open_catalog(source)
        result = copy.copy_run(catalog, self._open_catalog(destination))
        if result.failed or not before:
            return
        is_copied = destination.find_copy(_get_id(before[0])) or before[0] not in source.listed()
        source.require(destination.commits and is_copied, "a copy that succeeds has the latest checkpoint")

        # A job with other rules starts on the copy, and then the source's newer saves are forced onto it.
        location = self._open_catalog(destination).primary
        rules = RetentionRules(keep_last=9, best_metric="loss")
        LogWriter(location, location.read_head(), None, rules, None, has_backup=True)
        copy.copy_run(catalog, self._open_catalog(destination), force=True)
        source.require(location.read_head().record.rules == rules, "a copy keeps the destination's rules")

    def _copy_between_disks(self):
        world = self._world
        self._wait_until(lambda: world.other.commits)
        world.scheduler.pause(stall=self._random.randrange(_WAIT_PAUSES))
        source, destination = self._random.sample([world.primary, world.other], 2)
        if self._random.random() < 0.7:  # as a job starts to save there
            earlier_claims = list(destination.claims)
            self._wait_until(lambda: destination.claims != earlier_claims)
        force, claim_count = self._random.random() < 0.8, len(destination.claims)
        adopted = world.backup.commits[-1:]
        result = copy.copy_run(self._open_catalog(source), self._open_catalog(destination), force=force)
        jobs = [each for each in destination.claims[:claim_count] if each.name.startswith("job")]
        destination.require(force or not (jobs and result.written), "only a forced copy fences a job")
        for summary in result.written[-1:]:
            if adopted and summary.id == _get_id(destination.commits[-1]):
                self._require_not_superseded(summary, adopted[0], source, destination)

    def _require_not_superseded(self, summary, adopted, source, destination):
        """A copy has made `summary` the latest of `destination`. `adopted` was the backup's latest."""
        if _get_id(adopted) in map(_get_id, destination.commits[:-1]):
            self._world._require_not_behind(summary, adopted, source)

    def _merge_disks(self):
        """Copy one disk into the other, which must not make a third checkpoint the latest."""
        world = self._world
        source, destination = self._random.sample([world.primary, world.other], 2)
        with suppress(*_REFUSALS):
            before = {self._find_latest(source), self._find_latest(destination)}
            copy.copy_run(self._open_catalog(source), self._open_catalog(destination), force=True)
            is_kept = self._find_latest(destination) in before
            destination.require(is_kept, "a copy does not make superseded work the latest")

    def _move_location(self):
        """Replace a location by a copy of it, as when a bucket or a disk is retired."""
        world = self._world
        old = self._random.choice([world.backup, world.backup, world.primary])
        new, disks = world._create_location("copy"), dict.fromkeys([world.primary, world.other])
        with suppress(*_REFUSALS):
            before = [self._find_latest(disk) for disk in disks]
            if not old.commits:
                return
            result = copy.copy_run(self._open_catalog(old), self._open_catalog(new))
            old.require(not result.failed, "an undisturbed copy succeeds")
            for name in ("objects", "uploads", "commits", "_needs", "_rank_manifests", "_facts"):
                setattr(old, name, getattr(new, name))
            after = [self._find_latest(disk) for disk in disks]
            old.require(before == after, "moving a location leaves the run's latest")

    def _remove_checkpoint(self):
        world, location = self._world, self._choose_location()
        self._wait_until(lambda: len(location.listed()) > 1)
        if not location.listed():
            return
        checkpoint = _get_id(self._random.choice(location.listed()[:-1] * 4 + location.listed()))
        force = self._may_override and self._random.random() < 0.3
        named = [location]
        if world.backup and location is not world.backup and self._random.random() < 0.5:
            named.append(world.backup)
        copies = [(each, each.find_copy(checkpoint)) for each in named]
        plan = removal.CheckpointRemoval(self._open_catalog(*named), checkpoint, force=force)
        for each in world.locations:  # a replicator may also skip it
            each.removed[checkpoint] = force or each.removed.get(checkpoint, False)
        process, start = world.scheduler.current.process, len(world.network.trace)
        plan.execute()
        for each, commit in copies:
            each.require(commit not in each.listed(), "a removal that succeeds has deleted the checkpoint")
        calls = (what for who, what, _ in world.network.trace[start:] if who == process.name)
        changed = {name for name, verb, _ in calls if verb not in ("read", "list")}
        location.require(changed <= {each.name for each in named}, "a removal changes only named locations")

    def _remove_run(self):
        world = self._world
        location, backup_objects = world.primary, dict(world.backup.objects) if world.backup else None
        catalog, force = self._open_catalog(location, attach=False), self._random.random() < 0.5
        tagged = [summary for summary in catalog.list_summaries(catalog.read_heads()) if summary.tags]
        location._claimed = location._check_invariants = lambda *arguments: None
        world.network.fault_rate = self._random.choice([0, 0.25])
        try:
            removal.RunRemoval(catalog, force=force).execute()
        except (StorageError, ConfigError):
            world.network.disable_faults()
            world.scheduler.current.process.cut_off = None, 0
            with suppress(ConfigError):  # a reader refuses the run, or reads all of it
                for commit in location.listed():
                    world._load(self._open_catalog(location, attach=False), _get_id(commit))
        else:
            location.require(not location.objects, "a removal that succeeds has deleted the run")
            location.require(force or not tagged, "only a forced removal deletes a tagged checkpoint")
        location.require(
            not world.backup or world.backup.objects == backup_objects, "an unnamed backup stays"
        )

    def _import(self):
        world, location = self._world, self._choose_location()
        world.scheduler.pause(stall=self._random.randrange(_WAIT_PAUSES))
        if not location.commits:
            return
        claim_count = len(world.backup.claims) if world.backup else 0
        catalog = self._open_catalog(location)
        destination = ImportDestination(catalog, force=True)
        writer = _ImportWriter(destination.claim_run(), destination)
        world._save(writer, catalog.primary, location, {name: self._random.randbytes(16) for name in "abcd"})
        process = world.scheduler.current.process
        if catalog.backup or location is world.backup:
            rivals = {*world.backup.claims[claim_count:], location.claims[-1]} - {process}
            disk = world.primary if location is world.backup else location
            is_latest = rivals or self._find_latest(disk) == _get_id(location.commits[-1])
            location.require(is_latest, "an import that succeeds is the run's latest")

    def _demote_best(self):
        """Give the best a score just behind the runner-up's, between the plans of two pruners."""
        world, location = self._world, self._choose_location()

        def get_leaders():
            return sorted(location.listed(), key=_get_loss)[:2]

        self._wait_until(lambda: len(location.listed()) > 2 and location.commits[-1] not in get_leaders())
        if len(leaders := get_leaders()) < 2 or world.primary.offered:
            return
        checkpoint, loss = _get_id(leaders[0]), _get_loss(leaders[1]) + 1e-9
        for each in world.locations:
            each.offered[checkpoint], each.has_all_annotations = loss, False
        world.scheduler.spawn(world._process("prune"), partial(self._prune, location))
        catalog = self._open_catalog(location, attach=self._random.random() < 0.3)
        tagging.add_late_metrics(catalog, catalog.read_heads(), checkpoint, {"loss": loss})
        self._demoted[checkpoint] = loss, location
        self._prune(location)

    def _prune(self, location):
        with suppress(StorageError, *_REFUSALS):
            catalog = self._open_catalog(location)
            heads = catalog.read_heads()
            if catalog.primary in heads:
                removal.prune_primary(catalog, heads, self._world.rules, automatic=False)

    def _check_demotions(self):
        world = self._world
        for checkpoint, (loss, location) in self._demoted.items():
            lowest = min(map(_get_loss, location.listed()))
            location.require(lowest <= loss, "two pruners keep the best or the runner-up")
            disks = dict.fromkeys([world.primary, world.other]) if location is world.backup else [location]
            for disk in disks:
                with suppress(ConfigError):  # two disks may have begun two runs
                    catalog = _create_observer(world, disk)
                    summaries = catalog.list_summaries(catalog.read_heads())
                    losses = {each.metrics["loss"] for each in summaries if each.id == checkpoint}
                    location.require(losses <= {loss}, "a worse score is not forgotten")

    def _verify(self):
        location = self._choose_location()
        if location.commits:
            _, findings = verify_run(self._open_catalog(location), None, repair=True)
            problems = [(each.corruption.key, each.corruption.problem) for each in findings]
            location.require(not problems, f"verify does not take a race for corruption: {problems}")

    def _repair(self):
        world, location = self._world, self._world.primary
        keys = [
            key for key, data in location.objects.items() if key[:5] == "data/" and data[:8] != b'{"rank":'
        ]
        key = self._random.choice(keys)
        location.objects[key] = bytes(len(location.objects[key]))
        catalog = self._open_catalog(location)
        _, findings = verify_run(catalog, None, repair=True)
        if all(finding.repaired for finding in findings):
            _, remaining = verify_run(catalog, None, repair=False)
            location.require(findings and not remaining, "a repair that succeeds leaves no corruption")
        else:
            lost = {c.summary.id for each in findings for c in each.corruption.affected_commits}
            is_backed_up = catalog.backup and all(map(world.backup.find_copy, lost))
            location.require(not is_backed_up, "a repair restores what the backup holds")

    def _run_alone(self, command):
        self._world.scheduler.spawn(self._world._process("operate"), command)
        self._world.scheduler.run()

    def _wait_until(self, condition):
        if not condition():
            self._world.scheduler.wait_until(condition, _WAIT_PAUSES)

    def _choose_location(self):
        return self._random.choice(self._world.locations)

    def _open_catalog(self, location, backup=None, *, attach=True):
        """Open the run as the command line does, which finds the backup if none is named."""
        world = self._world
        catalog = world.catalog(location, backup)
        catalog.open_stored_backup = lambda link: Catalog(catalog.primary, world._open_location(world.backup))
        return stored_backup.attach_stored_backup(catalog) if attach else catalog

    def _find_latest(self, disk):
        catalog = _create_observer(self._world, disk)
        latest = catalog.find_latest(catalog.read_heads())
        return latest and latest.id


class _ImportWriter:
    """Commits the content of `World._save` in the order that the importer assigns."""

    def __init__(self, writer, destination):
        self._writer, self._destination = writer, destination
        self.begin_transaction = writer.begin_transaction

    def commit(self, uploaded):
        return self._writer.commit(
            uploaded._replace(summary=self._destination.assign_order(uploaded.summary))
        )


class _InstantNetwork:
    """Lets an invariant read the locations at one moment, without a fault."""

    page_size = 1000

    def call(self, what, effect, *, writes=False):
        return effect()


def _create_observer(world, disk):
    def open_location(stored):
        store = NoBackoffStore(MemoryStore(stored, _InstantNetwork(), None), stored.name, 0)
        return Location(store, Tuning(concurrency=1), world.runtime)

    return Catalog(*map(open_location, filter(None, (disk, world.backup))))


def _get_id(commit):
    return commit["summary"]["id"]


def _get_loss(commit):
    return commit["summary"]["metrics"]["loss"]
