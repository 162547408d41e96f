"""The protocol holds in every schedule, and the schedules notice when one of its rules is broken."""

import inspect
import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cloudckpt._errors import CorruptionError
from cloudckpt._format.manifest import Manifest
from cloudckpt._repository import retention
from cloudckpt._repository.claims import JobClaims
from cloudckpt._repository.log import ordering, stored_backup
from cloudckpt._repository.log.annotations import AnnotationView
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import LogWriter
from cloudckpt._repository.maintenance import copy, garbage_collection, indexer, removal, tagging
from cloudckpt._repository.maintenance.garbage_collection import Demotion, GarbageCollector
from cloudckpt._repository.maintenance.import_destination import ImportDestination
from cloudckpt._repository.maintenance.replication_queue import ReplicationQueue
from cloudckpt._repository.run_writer import RunWriter
from cloudckpt._tools import verify
from tests.simulation.scheduler import ViolationError
from tests.simulation.world import World

_MAX_SCHEDULES = 3000  # schedules; each of these is noticed far sooner

# What is broken: the method, a piece of its source, and its replacement.
BREAKS = {
    "1 the log is not probed forward": (
        Location._find_head,
        "while probe <= last + 2",
        "while probe <= start",
    ),
    "1 a manifest counts without its record": (
        Location._find_head,
        "last < start and self._is_record_lost(start, manifests)",
        "last < start",
    ),
    "2 a stale writer may claim": (LogWriter.__init__, "last.claim > restored_at", "False"),
    "2 a claim drops the latest commit": (
        LogWriter.__init__,
        "latest_commit=head.latest_commit",
        "latest_commit=None",
    ),
    "3 the commit comes before the manifest": (
        LogWriter.commit,
        "self._create_manifest(manifest)",
        "keys.format_manifest_key(sequence_number, 16 * '0')",
    ),
    "3 a manifest is retried under the same name": (
        LogWriter._create_manifest,
        "return self.location.store.call_with_retry(attempt)",
        "key = keys.format_manifest_key(manifest.sequence_number, self.location.runtime.generate_id()); "
        "self.location.store.create(key, data); return key",
    ),
    "4 any conflict is taken for one's own": (
        LogWriter._append_record,
        ".nonce == record.nonce",
        " is not None",
    ),
    "4 any conflict is taken for another's": (LogWriter._append_record, ".nonce == record.nonce", " is None"),
    "4 a commit is not resolved before the next save": (
        LogWriter.begin_transaction,
        "self.resolve_pending_commit()",
        "pass",
    ),
    "5 data of an older checkpoint is reused": (
        LogWriter.resolve_pending_commit,
        "= record, stored, None",
        "= record, stored and ([*(self._latest_references or [[]])[0], *stored[0]], stored[1]), None",
    ),
    "5 data of an older checkpoint's rank manifest is reused": (
        LogWriter.resolve_pending_commit,
        "= record, stored, None",
        "= record, stored and "
        "(stored[0], self._latest_references and self._latest_references[1] or stored[1]), None",
    ),
    "7 a rank manifest is garbage": (Manifest.get_object_sizes, "sizes[ref.key] = ref.size", "pass"),
    "7 the data of a rank manifest is garbage": (Manifest.get_object_sizes, "sizes |= ref.objects", "pass"),
    "6 the latest commit is pruned like any other": (
        GarbageCollector._plan_at_head,
        "commit == head.latest_commit or commit.summary.id in retained_ids",
        "commit.summary.id in retained_ids - {head.latest_commit.summary.id}",
    ),
    "6 manifests beyond the head are pruned": (
        Location.read_history,
        "if number > last or ",
        "if number > last: history.uncommitted_keys.append(key)\n        if number > last or ",
    ),
    "6 data goes before its manifest": (
        GarbageCollector.execute_plan,
        "# Manifests go first",
        "self._location.store.delete([key for key, _ in plan.garbage])  #",
    ),
    "6 the last finite checkpoint is pruned": (retention.get_recovery_checkpoints, "known[-1:] + ", ""),
    "6 an unknown checkpoint before a NaN is pruned": (
        retention.get_recovery_checkpoints,
        " + possible[-1:]",
        "",
    ),
    "6 the last checkpoint between two steps is pruned": (
        retention.get_recovery_checkpoints,
        "history[-1].mid_step",
        "False",
    ),
    "7 the listing from before the head is trusted": (
        GarbageCollector.plan_deletions,
        "plan.has_deletions and",
        "False and",
    ),
    "7 data beyond the head is collected": (
        GarbageCollector._plan_at_head,
        "item[0], head.sequence_number)",
        "item[0], 10**9)",
    ),
    "7 a latest commit that is gone is ignored": (
        GarbageCollector._plan_at_head,
        "if head.latest_commit else {}",
        "if head.latest_commit and location.has_object(head.latest_commit.manifest) else {}",
    ),
    "7 marking goes on after a read error": (
        GarbageCollector._plan_at_head,
        "except NotFoundError:",
        "except Exception:",
    ),
    "7 a wait leaves out a collection that was deferred": (
        RunWriter.flush,
        "replica.pruner.request_deferred_pruning()",
        "pass",
    ),
    "7 unfinished uploads are left": (
        GarbageCollector.execute_plan,
        "plan.should_abort_upload",
        "lambda key: False",
    ),
    "8 a launch takes no new number": (LogWriter.__init__, "+ numbers_launch", "or 1"),
    "8 checkpoints are ordered by their saves": (
        ordering.merge_histories,
        "item[1].sort_key",
        "item[1].summary.generation",
    ),
    "8 a job that cannot reach its backup takes a new number": (
        RunWriter.commit,
        "launch=self._launch_number",
        "launch=self._launch_number + (3 if self.has_backup and len(self._claimed_replicas) < 2 else 0)",
    ),
    "8 a commit does not count for the launch that replicated it": (
        LogWriter.commit,
        "self.last_record.launch if self._is_backup and not older else 0",
        "0",
    ),
    "8 a location goes by the checkpoints' own numbers": (
        Location.read_history,
        "commit.sort_key",
        "commit.summary.sort_key",
    ),
    "8 what is built on an adopted checkpoint is not adopted": (
        ordering._apply_adoptions,
        "commit.with_min_launch(launch)",
        "commit.with_min_launch(launch if commit.summary.id in {c.summary.id for c in other.commits} else 0)",
    ),
    "9 an added checkpoint loses its order": (LogWriter.commit, ".with_min_launch(min_launch)", ""),
    "9 an older checkpoint becomes the latest commit": (LogWriter.commit, "if older:", "if False:"),
    "9 an added checkpoint is taken for garbage": (
        Location.read_history,
        "record.new_commit and record.new_commit.manifest == key",
        "record.latest_commit and record.latest_commit.manifest == key",
    ),
    "9 older checkpoints are never copied": (ReplicationQueue.select_next, "latest or first", "latest"),
    "9 the last finite checkpoint is not copied": (
        ReplicationQueue._refresh_pending,
        "retention.compute_retained_ids(history, rules)",
        "retention.compute_retained_ids("
        "[s for s in history if not s.finite or s in (best, *history[-2:])], rules)",
    ),
    "9 a wait ends before the backup has the latest": (
        RunWriter._flush_replication,
        "yield from self._replicator.flush()",
        "pass",
    ),
    "10 a tag counts for nothing": (retention.compute_retained_ids, "if summary.tags]", "if False]"),
    "10 a pruner closes no guard": (
        GarbageCollector._tombstone_pruned,
        "planned.try_tombstone",
        "bool",
    ),
    "10 a pruner that has lost its guard deletes the data": (
        GarbageCollector.execute_plan,
        "garbage=(), ",
        "",
    ),
    "10 a tagger opens no guard": (
        tagging._annotate_copies,
        "AnnotationListing(location).protect_from_pruning(commit)",
        "True",
    ),
    "10 a tagger does not look for the manifest": (
        tagging._annotate_copies,
        " and location.has_object(commit.manifest)",
        "",
    ),
    "10 a dead pruner's work is not finished": (
        garbage_collection._select_retained_ids,
        "commit.copy_id not in listing.tombstoned",
        "True",
    ),
    "10 the annotations of pruned checkpoints are left": (
        GarbageCollector.execute_plan,
        ", *plan.stale_annotation_keys]",
        "]",
    ),
    "10 the annotations of a copy in flight are collected": (
        garbage_collection._find_stale_annotations,
        "annotation.sequence_number <= plan.head_sequence_number and ",
        "",
    ),
    "10 late metrics count for nothing": (
        garbage_collection._select_retained_ids,
        "metrics=with_metrics",
        "metrics=False",
    ),
    "10 an untag stays in its own location": (
        AnnotationView.replicate_to,
        "self.latest_untags.items()",
        "()",
    ),
    "10 a tag stays in its own location": (
        AnnotationView.replicate_to,
        "location.read_history(location.read_head()).commits",
        "()",
    ),
    "11 the index leaves out reused data": (
        indexer.Indexer._add_entry,
        "sorted(data)",
        "sorted(key for key in data "
        "if keys.parse_sequence_number(key, keys.DATA_PREFIX) == commit.sequence_number)",
    ),
    "11 the data of an indexed checkpoint is collected": (
        GarbageCollector._get_indexed_references,
        "[key].data",
        "[key].data[1:]",
    ),
    "11 the index says which checkpoints there are": (
        Location.read_history,
        "for key in head.manifest_keys",
        "for key in [*head.manifest_keys, *self.index_entries] if key.startswith(keys.MANIFEST_PREFIX)",
    ),
    "11 the index is not written": (indexer.Indexer._write_pages, "location.store.create(key, data)", "pass"),
    "11 replaced pages are left": (indexer.Indexer._write_pages, "location.store.delete(replaced)", "pass"),
    "12 a pending commit's generation is used again": (
        RunWriter.commit,
        ".highest_generation",
        ".generation",
    ),
    "12 a copy goes on after a failover": (RunWriter._set_target, "self._replicator.cancel()", "pass"),
    "12 saves never return to the primary": (RunWriter._select_target, "replicator.is_caught_up", "False"),
    "12 saves return to a primary that has not caught up": (
        RunWriter._select_target,
        "replicator.is_caught_up",
        "self._claims.primary.is_claimed",
    ),
    "12 a save does not fail over": (RunWriter.prepare_retry, "is_outage and others", "False"),
    "13 a late claim fences a later launch": (
        JobClaims._reject_later_launch,
        "other.launch >= own.launch or started_later",
        "False",
    ),
    "the log does not stay": (
        GarbageCollector.execute_plan,
        "*plan.uncommitted_keys",
        "*plan.uncommitted_keys, *(keys.format_record_key(c.sequence_number) for c in plan.pruned)",
    ),
}

# The same, after the command of `Operator` that every schedule runs.
OPERATOR_BREAKS = {
    "10 a worse score is deleted with its copy": (
        "demote_best",
        Demotion.protect_successors,
        "in self.demoted_ids",
        "in ()",
    ),
    "10 the new best is not protected from an earlier plan": (
        "demote_best",
        garbage_collection._find_demotion,
        "ranking[: rules.keep_best]",
        "()",
    ),
    "14 a copy drops the launch number": (
        "move_location",
        copy._CopyDestination._claim,
        "min_launch=self._launch",
        "min_launch=0",
    ),
    "14 a copy drops adoptions": (
        "move_location",
        copy.copy_checkpoint,
        "min_launch=commit.effective_launch",
        "min_launch=commit.effective_launch * writer._is_backup",
    ),
    "14 a copy replaces the rules": (
        "copy_to_empty",
        copy._CopyDestination._claim,
        "is_behind and not record.trained",
        "True",
    ),
    "14 a copy ignores that the latest was pruned": (
        "copy_to_empty",
        copy._copy_once,
        "pruned.append(commit.summary)",
        "pass",
    ),
    "14 an import takes no launch number": (
        "import",
        ImportDestination.claim_run,
        "max(head.highest_launch for head in self._heads.values()) + 1",
        "1",
    ),
    "15 a copy between disks ignores the backup": (
        "merge_disks",
        stored_backup.attach_stored_backup,
        "return attached",
        "return catalog",
    ),
    "15 rm deletes from a backup that is not named": (
        "remove_checkpoint",
        stored_backup.attach_stored_backup,
        "attached.named_locations = [primary]",
        "pass",
    ),
    "rm deletes the last finite checkpoint": (
        "remove_checkpoint",
        removal.CheckpointRemoval.__init__,
        "in named.items())",
        "in ())",
    ),
    "rm deletes a tagged run": (
        "remove_run",
        removal._describe_tags,
        "if not names:",
        "if True:",
    ),
    "verify reports a repair that it has not made": (
        "repair",
        verify._repair_finding,
        "repair_object(inventory, corruption, sources)",
        "pass",
    ),
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    """The schedules warn of thousands of faults."""
    caplog.set_level(logging.ERROR, "cloudckpt")


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_promise_holds_in_every_schedule(first):
    for seed in range(first, first + 50):
        try:
            World(seed).run()
        except Exception as error:
            pytest.fail(f"{error!r}\nReplay it: python -m tests.simulation --seed {seed}")


def test_the_schedules_reach_every_kind_of_fault():
    seen = set()
    for seed in range(50):
        world = World(seed)
        world.run()
        seen |= {(who.split()[0], outcome) for who, _, outcome in world.network.trace}
    outcomes = ("dropped", "reply lost", "late", "reply lost, crash")
    assert seen >= {
        ("network", "arrives"),
        ("read", "dropped"),
        ("collect", "ok"),
        *(("job", f) for f in outcomes),
    }


def test_a_seed_gives_the_same_calls_in_any_process_and_needs_no_torch():
    script = "import sys, tests.simulation.__main__ as s; s.replay(6); assert 'torch' not in sys.modules"
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert first == second
    assert first.count(b"\n") > 100


@pytest.mark.parametrize("name", BREAKS | OPERATOR_BREAKS)
def test_breaking_a_rule_is_noticed(name, monkeypatch):
    command, method, old, new = OPERATOR_BREAKS.get(name) or (None, *BREAKS[name])
    module, source = inspect.getmodule(method), textwrap.dedent(inspect.getsource(method))
    assert source.count(old) == 1, "The method has changed: describe this break anew."
    broken = {}
    exec(source.replace(old, new), vars(module), broken)
    owner = getattr(module, method.__qualname__.split(".")[0]) if "." in method.__qualname__ else module
    monkeypatch.setattr(owner, method.__name__, broken[method.__name__])
    for seed in range(_MAX_SCHEDULES):
        try:
            world = World(seed)
            if command is None or world._operator.select_command(command):
                world.run()
        except ViolationError as violation:
            print(f"\n{name}: schedule {seed + 1}: {violation}")
            return
        except CorruptionError:
            continue  # the job itself has complained, and that proves nothing about the invariants
    pytest.fail(f"{_MAX_SCHEDULES} schedules noticed nothing.")


def test_the_soak_command_runs_with_the_default_start_method():
    command = [sys.executable, "-m", "tests.simulation", "3"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=120)
    assert output.startswith("3 schedules, ")
    assert " 0 failed" in output
