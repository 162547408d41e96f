"""Outages of a job's primary, saves that fail over to the backup, and the invariants of rules 12 and 13."""

import random
from contextlib import suppress
from functools import partial

from cloudckpt._errors import ConfigError, FencedError, StorageError
from cloudckpt._format.records import Claimant
from tests.simulation.store import Outage


class PrimaryOutages:
    def __init__(self, world, seed):
        self._world, self._random = world, random.Random(f"outages {seed}")
        self.is_active = world.backup is not None and self._random.random() < 0.5
        self._savers = {}  # step: the process that saved it
        self._claimants = {location: [] for location in world.locations}  # of each claim, in order
        for location in world.locations:
            location.on_claim = partial(self._check_claim, location)

    def schedule_outage(self, disk, probability=0.3, max_delay=2):
        """Perhaps make `disk` unreachable for the current process, within `max_delay` pauses."""
        scheduler = self._world.scheduler
        process, outages = scheduler.current.process, self._world.network.outages
        if (
            self.is_active
            and scheduler.pauses >= outages.get(process, Outage()).stop
            and self._random.random() < probability
        ):
            start = scheduler.pauses + self._random.randrange(max_delay)
            outages[process] = Outage(disk.name, start, start + self._random.randrange(20, 400))

    def create_writer_options(self):
        claimant = Claimant(time=self._world.runtime.now(), host="host", ranks=1)
        return {"claimant": claimant, "backup_every": self._random.choice([0, 0, 2]) if self.is_active else 0}

    def save_with_failover(self, job, disk, state):
        """Attempt a save as `SaveExecutor` does, without its collectives."""
        world = self._world
        self.schedule_outage(disk, max_delay=20)
        job.begin_save()
        while True:
            self._savers[len(world.saved)] = world.scheduler.current.process
            try:
                return world._save(
                    job, job.target.location, world.backup if job.target.is_backup else disk, state
                )
            except (StorageError, FencedError) as error:
                if not job.prepare_retry(error):
                    raise

    def _check_claim(self, location, record):
        claimant, earlier = record.get("claimant"), self._claimants[location]
        backup = self._world.backup
        is_late = claimant and location is not backup and claimant in self._claimants.get(backup, ())
        if is_late and earlier and earlier[-1]:
            is_later = claimant["time"] >= earlier[-1]["time"]
            location.require(is_later, "a late claim on the primary fences no job that started later")
        earlier.append(claimant)

    def check_recovery(self):
        """Without other faults, a job must save through an outage, and its primary must then catch up."""
        world, process = self._world, self._world.scheduler.current.process
        self._check_generations()
        if not self.is_active:
            return
        self.is_active, primary, backup = False, world.primary, world.backup
        catalog = world.catalog(primary, backup, trainer=True)
        with suppress(ConfigError):  # two disks may have begun two runs
            heads = catalog.read_heads()
            state, job = world._restore(catalog, heads), world._claim(catalog, heads)
            world.network.outages[process] = Outage(primary.name, 0, float("inf"), delivers_late=False)
            try:
                for _ in range(2):
                    self.save_with_failover(job, primary, state)
            except StorageError:
                primary.require(False, "an outage of the primary fails no save")
            del world.network.outages[process]
            latest = backup.commits[-1]["summary"]["id"]
            job.wait()
            primary.require(primary.find_copy(latest), "the primary catches up after an outage")
            primary.require(not job.target.is_backup, "saves return to the primary")
            job.close()

    def _check_generations(self):
        summaries = {
            c["summary"]["step"]: c["summary"] for each in self._world.locations for c in each.commits
        }
        last_generations = {}
        for step in sorted(summaries.keys() & self._savers.keys()):
            process, generation = self._savers[step], summaries[step]["generation"]
            is_ascending = generation > last_generations.get(process, 0)
            self._world.primary.require(is_ascending, "a job's generations ascend across both locations")
            last_generations[process] = generation
