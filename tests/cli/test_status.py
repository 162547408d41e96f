import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import cloudckpt
from cloudckpt._format import keys
from cloudckpt._format.envelope import decode_envelope, encode_envelope
from cloudckpt._format.records import LogRecord
from tests.cli.runs import HOSTILE, at, contents, flip, job, train, under
from tests.support.fault_proxy import status as refusal

FORMAT = Path(__file__).parent.parent / "format"


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")


@pytest.fixture
def skip(monkeypatch):
    """Moves both clocks on by so many seconds, or only the wall clock."""
    wall, monotonic, skipped = time.time, time.monotonic, {"wall": 0, "monotonic": 0}
    monkeypatch.setattr(time, "time", lambda: wall() + skipped["wall"])
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + skipped["monotonic"])

    def move(seconds, only_wall=True):
        skipped["wall"] += seconds
        skipped["monotonic"] += 0 if only_wall else seconds

    return move


@pytest.fixture
def launch(skip):
    """One launch of a loop of 1,000 s a step, which ends by `end` in the step that would make `until`."""

    def run(place, until=None, end=None, backup=None, steps=8, strict=True, **settings):
        try:
            with job(place, backup, every=2, **settings) as ckpt:
                for step in ckpt.loop({"w": torch.zeros(2)}, steps, strict=strict):
                    ckpt.wait()
                    skip(1000)
                    if step + 1 == until:
                        end(ckpt)
        except (Crash, cloudckpt.Preempted):
            assert until

    return run


def crash(ckpt):
    raise Crash


def preempt(ckpt=None):
    os.kill(os.getpid(), signal.SIGTERM)


def status(place, backup=None):
    more = {"backup": backup.uri, "backup_storage_options": backup.options} if backup else {}
    return cloudckpt.status(place.uri, storage_options=place.options, **more)


def story(run):
    return [(each.first_step, each.last_step, each.outcome) for each in run.launches]


def thousands(*seconds):
    return [round(each / 1000, 1) for each in seconds]


def test_a_spot_job_on_each_store(cli, location, launch, skip):
    launch(location, 3, preempt, keep_last=1)
    skip(2000)
    launch(location, 4, crash, keep_last=1)  # before any save
    launch(location, 6, crash, keep_last=1)  # two steps after its save
    launch(location, keep_last=1)
    before = contents(location)

    run = status(location)
    assert story(run) == [(0, 3, "preempted"), (3, None, "unknown"), (3, 4, "unknown"), (4, 8, "finished")]
    assert [each.saves for each in run.launches] == [2, 0, 1, 2]
    assert {(each.host, each.ranks) for each in run.launches} == {(socket.gethostname(), 1)}
    assert thousands(run.progress_seconds, run.wall_seconds) == [8, 13]
    assert run.progress_share == pytest.approx(8 / 13, abs=0.01)
    assert run.preemptions == 1 and run.bounds["preemptions"] == "at least"
    assert run.stall_seconds > 0 and run.restore_seconds > 0
    assert run.latest.step == 8 and run.stored_bytes == sum(map(len, before.values()))
    assert run.backup_lag is None and run.backup_stored_bytes is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.launches[0].outcome = "finished"

    printed = cli("status", *at(location), "--json").json
    assert [each["outcome"] for each in printed["launches"]] == [each.outcome for each in run.launches]
    assert printed["latest"]["id"] == run.latest.id and printed["bounds"] == run.bounds
    text = cli("status", *at(location)).out
    assert "at least 1 preemption" in text and "of 3h 36m of wall time" in text and "█" in text
    assert contents(location) == before


def test_a_run_whose_launches_all_ended_in_good_order_has_no_bounds(local, launch):
    launch(local, 3, preempt)
    launch(local, 5, cloudckpt.Checkpointer.stop)
    run = status(local)
    assert story(run) == [(0, 3, "preempted"), (3, 5, "stopped")] and not run.bounds and not run.notes


def test_time_after_the_end_of_a_run_is_not_wall_time(local, launch, skip):
    launch(local, steps=2)
    skip(50_000)
    launch(local, steps=2)
    run = status(local)
    assert story(run) == [(0, 2, "finished"), (2, None, "finished")] and thousands(run.wall_seconds) == [2]
    skip(50_000)
    launch(local, steps=4)
    run = status(local)
    assert story(run)[1:] == [(2, None, "unknown"), (2, 4, "finished")] and thousands(run.wall_seconds) == [4]


def test_a_running_job_is_seen_and_not_disturbed(cli, local):
    with job(local, every=1) as ckpt:
        assert ckpt.run_id and status(local).launches == () and status(local).progress_share is None
        assert "no checkpoint yet" in cli("status", local.uri).out
        for step in ckpt.loop({"w": torch.zeros(2)}, 2):
            ckpt.wait()
            assert story(status(local)) == [[(None, None, "unknown")], [(0, 1, "unknown")]][step]
            assert "may still be running" in cli("status", local.uri).out
    assert story(status(local)) == [(0, 2, "finished")]


def test_tags_and_late_metrics_are_shown_and_counted(local):
    train(local, [1])
    cloudckpt.tag(local.uri, 1, "keep")
    cloudckpt.annotate(local.uri, 1, metrics={"bleu": 3})
    run = status(local)
    assert (run.latest.tags, run.latest.metrics["bleu"]) == (("keep",), 3)
    assert run.stored_bytes == sum(map(len, contents(local).values()))


def test_no_run_is_an_error(cli, local):
    with pytest.raises(cloudckpt.NotFoundError, match="no run at"):
        status(local)
    assert "no run at" in cli("status", local.uri, status=3).err


def test_a_notice_during_a_periodic_save_is_a_preemption(local):
    class Noticing:
        def state_dict(self):
            if reached == 1:
                preempt()
            return {}

        def load_state_dict(self, state):
            pass

    reached = 0
    with pytest.raises(cloudckpt.Preempted), job(local, every=2) as ckpt:
        for reached in ckpt.loop({"it": Noticing()}, 8):  # noqa: B007
            pass
    assert story(status(local)) == [(0, 2, "preempted")]


def test_a_loop_by_hand_starts_with_its_restore_and_has_its_stall_taken_off(local, skip):
    class Slow:
        def state_dict(self):
            skip(delays.pop() if delays else 0, only_wall=False)
            return {}

        def load_state_dict(self, state):
            pass

    with job(local) as ckpt:
        ckpt.restore({"w": torch.zeros(2)})
        for step in (1, 2):
            skip(1000)
            delays = [400] if step == 2 else []
            ckpt.save(step, {"slow": Slow()})
    run = status(local)
    assert thousands(run.progress_seconds, run.stall_seconds, run.wall_seconds) == [2, 0.4, 2.4]


def test_work_that_is_rolled_back_is_no_progress(cli, local, launch):
    launch(local, 7, preempt)
    launch(local, resume=2)
    run = status(local)
    assert story(run) == [(0, 7, "preempted"), (2, 8, "finished")]
    assert [each.discarded_saves for each in run.launches] == [3, 0]
    assert thousands(run.progress_seconds, run.wall_seconds) == [8, 13]
    assert " 1/4 " in cli("status", local.uri).out
    launch(local, resume="none", steps=2)
    assert thousands(*(each.progress_seconds for each in status(local).launches)) == [0, 0, 2]


@pytest.mark.parametrize(("back_to", "wall"), [(2, 11), (4, 9)])
def test_nor_is_work_that_a_loop_rolls_back(local, skip, back_to, wall):
    state, todo = {"w": torch.zeros(2)}, [back_to]
    with job(local, every=2) as ckpt:
        for step in ckpt.loop(state, 8):
            skip(1000)
            if step == 4 and todo:
                ckpt.restore(state, todo.pop())
    run = status(local)
    assert thousands(run.progress_seconds, run.wall_seconds) == [8, wall]


def test_launches_on_other_disks_are_known_from_the_backup(cli, new_location, s3, launch):
    first, second = new_location("local"), new_location("local")
    launch(first, 3, preempt, s3)
    launch(second, 5, preempt, s3)
    launch(second, 6, crash, s3)
    launch(first, backup=s3)
    whole = [(0, 3, "preempted"), (3, 5, "preempted"), (5, None, "unknown"), (5, 8, "finished")]
    for disk in (first, second, new_location("local")):
        run = status(disk, s3)
        assert story(run) == whole and run.backup_lag == 0 and thousands(run.progress_seconds) == [8]
    assert run.stored_bytes == 0 and run.backup_stored_bytes == sum(map(len, contents(s3).values()))
    assert "up to date" in cli("status", *at(first, s3)).out

    alone = status(first)
    # The last launch waited before its first save, which copied the second launch's checkpoints to its disk.
    assert story(alone) == [*whole[:2], whole[3]] and not any(each.discarded_saves for each in alone.launches)
    assert alone.bounds["progress_share"] == "at least" and "1 launch(es) left no record" in alone.notes[0]


def test_lag_and_a_launch_that_is_passed_over(cli, new_location, launch):
    stale, fresh, backup = (new_location("local") for _ in range(3))
    launch(stale, 2, preempt, backup)
    launch(stale, 7, preempt)  # these saves never reach the backup
    run = status(stale, backup)
    assert (run.backup_lag, run.backup_latest.step, run.latest.step) == (3, 2, 7)
    assert "3 saves behind, at step 2, saved 1h 23m ago" in cli("status", *at(stale, backup)).out
    launch(fresh, 3, crash, backup)
    launch(fresh, backup=backup)
    run = status(stale, backup)
    assert [each.discarded_saves for each in run.launches] == [0, 3, 0, 0] and run.backup_lag == 0
    assert thousands(*(each.progress_seconds for each in run.launches)) == [2, 0, 0, 6]


@pytest.mark.parametrize(("down", "key"), [("primary", ""), ("backup", ""), ("backup", "data")])
def test_one_location_down(cli, local, gcs, proxy_for, launch, down, key):
    proxy = proxy_for(gcs)
    places = [proxy.location, local] if down == "primary" else [local, proxy.location]
    launch(places[0], backup=places[1], steps=2)
    proxy.on("GET", key, refusal(403), times=None)
    result = cli("status", *at(*places), "--json")
    run = result.json
    assert "alone" in result.err and f"The {down} did not answer" in run["notes"][0]
    assert [each["outcome"] for each in run["launches"]] == ["finished"] and run["backup_lag"] is None
    assert run["stored_bytes" if down == "primary" else "backup_stored_bytes"] is None
    assert "up to date" not in cli("status", *at(*places)).out


def test_a_clock_that_is_behind_changes_no_order(cli, local, launch, skip):
    launch(local, 3, preempt)
    skip(-90_000)
    launch(local)
    run = status(local)
    assert story(run) == [(0, 3, "preempted"), (3, 8, "finished")] and thousands(run.wall_seconds) == [8]
    assert run.bounds == {"wall_seconds": "about", "progress_share": "about"}
    skip(-5000)
    assert "ahead of this one" in cli("status", local.uri).out


def test_any_one_record_may_be_damaged(local, launch):
    launch(local, 3, preempt)
    launch(local)
    for key in under(local, "log/"):
        whole = local.get(key)
        for damage in (flip, type(local).remove)[: 1 if key == under(local, "log/")[-1] else 2]:
            damage(local, key)
            run = status(local)
            assert story(run) == [(0, 3, "preempted"), (3, 8, "finished")], key
            assert "cloudckpt verify" in run.notes[0] and thousands(run.progress_seconds) == [8]
            local.put(key, whole)


def test_copies_and_imports_are_no_launches(cli, local, new_location, tmp_path, launch):
    torch.save({"w": torch.zeros(2)}, tmp_path / "step-2.pt")
    cli("import", tmp_path / "step-2.pt", local.uri)
    assert status(local).launches == () and "none recorded" in cli("status", local.uri).out
    launch(local, 5, preempt, strict=False)
    launch(local)
    cli("copy", local.uri, (copy := new_location("local")).uri)
    for place in (local, copy):
        run = status(place)
        assert story(run) == [(2, 5, "preempted"), (5, 8, "finished")] and not run.notes


def test_runs_of_version_1(cli, tmp_path):
    disk, backup = (
        shutil.copytree(FORMAT / "v1_stale" / name, tmp_path / name) for name in ("disk", "backup")
    )
    run = cloudckpt.status(disk, backup=backup)
    assert story(run) == [(None, 10, "unknown"), (10, 50, "unknown"), (10, 900, "unknown")]
    assert [each.discarded_saves for each in run.launches] == [0, 4, 0]
    assert run.launches[0].host is None and run.progress_share is None
    assert "older release" in cli("status", disk, "--backup", backup).out

    with cloudckpt.Checkpointer(disk, backup=backup) as ckpt:
        ckpt.save(ckpt.restore({"step": None}).step + 1, {"step": 901}, final=True)
    run = cloudckpt.status(disk, backup=backup)
    assert story(run)[2:] == [(10, 900, "unknown"), (900, 901, "finished")] and len(run.notes) == 1
    for log in FORMAT.glob("v1*/**/log"):
        assert cli("status", log.parent, "--json").json["launches"]


def many_launches(place, launches, saves, host):
    """Lengthens the log of a real launch."""
    train(place, [1])
    record = decode_envelope(place.get(keys.format_record_key(1)), LogRecord, "")
    slot, step, began = 1, 1, record.claimant.time
    for number in range(2, launches + 1):
        claimant = replace(record.claimant, time=began + 600 * number, host=host)
        records = [replace(record, claim=slot + 1, launch=number, claimant=claimant)]
        timings = replace(record.latest_commit.summary.timings, first_step=step)
        for index in range(1, saves + 1):
            step += 1
            summary = replace(
                record.latest_commit.summary, id=f"{step:016x}", step=step, generation=step, launch=number
            )
            summary = replace(summary, claimant=claimant, timings=timings, preempted=index == saves)
            summary = replace(summary, created=claimant.time + 500 * index / saves)
            records.append(replace(records[0], latest_commit=replace(record.latest_commit, summary=summary)))
        for record in records:
            slot += 1
            place.put(keys.format_record_key(slot), encode_envelope(replace(record, sequence_number=slot)))


@pytest.mark.parametrize("host", [HOSTILE * 50, "机器" * 99 + "e" + "\u0301" * 99], ids=["escapes", "wide"])
def test_hostile_hosts_keep_to_their_column(cli, local, host):
    from rich.cells import cell_len

    many_launches(local, 3, 1, host)
    lines = cli("status", local.uri).out.splitlines()
    assert all(line.isprintable() and max(len(line), cell_len(line)) <= 80 for line in lines)
    assert cli("status", local.uri, "--json").json["launches"][-1]["host"] == host


def test_a_long_host_loses_its_domain_first(cli, local):
    many_launches(local, 2, 1, "ip-10-0-113-27.eu-west-1.compute.internal")
    assert " ip-10-0-113-27 " in cli("status", local.uri).out


def test_500_launches_fit_an_ascii_screen_without_torch(local):
    many_launches(local, 500, 1, "höst-" * 9)
    code = "import sys, cloudckpt._cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command, plain = [sys.executable, "-c", code, "status", local.uri], {"PYTHONIOENCODING": "ascii"}
    text = subprocess.check_output(command, env={**os.environ, **plain}, encoding="ascii")
    lines = text.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80 and "\x1b" not in text and "\\u" not in text
    assert "499 preemptions" in text and any(line.startswith("500 ") and "#" in line for line in lines)


def test_show_prints_metadata_as_text(cli, local):
    metadata = {"git": "abc", HOSTILE: [HOSTILE, "größe", 1]}
    train(local, [1], metadata=metadata)
    line = cli("show", local.uri).out.splitlines()[1]
    assert line.startswith('metadata: {"git": "abc", "[bold red]') and "größe" in line and line.isprintable()
    assert cli("show", local.uri, "--json").json["checkpoint"]["metadata"] == metadata
    assert cli("ls", local.uri, "--json").json["checkpoints"][0]["metadata"] == metadata
