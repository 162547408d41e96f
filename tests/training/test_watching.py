import json
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from tqdm import tqdm

import cloudckpt
from cloudckpt import Checkpointer, ConfigError, Preempted, checkpoints
from tests.distributed.jobs import launch
from tests.run.states import HASTY, job
from tests.support import fault_proxy as faults


def test_without_logging_one_line_says_how_the_loop_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    for steps in (2, 3, 3):
        list(Checkpointer(tmp_path).loop({}, steps))
    assert capsys.readouterr() == (
        "",
        f"cloudckpt: Starting fresh in {tmp_path}, at step 0.\n"
        f"cloudckpt: Resumed {tmp_path} from step 2.\n"
        f"cloudckpt: {tmp_path} is finished already, at step 3.\n",
    )


def test_a_start_from_another_run_names_that_run(tmp_path, caplog):
    old, new, done = (tmp_path / name for name in ("old", "new", "done"))
    list(Checkpointer(old).loop({}, 2))
    with caplog.at_level(logging.INFO, "cloudckpt"):
        for uri, steps in ((new, 3), (new, 4), (done, 2)):
            list(Checkpointer(uri, init_from=old).loop({}, steps))
    assert [line for line in caplog.messages if line.startswith(("Starting", "Resumed"))] == [
        f"Starting {new} from step 2 of {old}.",
        f"Resumed {new} from step 3.",
        f"Starting {done} from step 2 of {old}, with no step left to do.",
    ]


def test_keep_every_alone_warns_that_nothing_is_deleted(tmp_path, caplog):
    Checkpointer(tmp_path / "pruned", keep_every=5, keep_last=1).save(1, {})
    assert not caplog.messages
    Checkpointer(tmp_path / "kept", keep_every=5).save(1, {})
    assert "keep_every alone deletes nothing" in caplog.text


def test_with_logging_the_line_is_logged_instead(tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "cloudckpt"):
        list(Checkpointer(tmp_path).epochs({}, [1], 0))
    assert "finished already" in caplog.text
    assert capsys.readouterr().err == ""


def test_every_event_reaches_the_training_thread_with_its_timings(tmp_path):
    events = []

    def note(event):
        assert threading.current_thread() is threading.main_thread()
        events.append(event)

    for steps in (4, 9):
        ckpt = Checkpointer(tmp_path / "run", backup=tmp_path / "backup", every=2, on_event=note)
        try:
            for step in ckpt.loop({"weight": torch.ones(9)}, steps):
                if step == 6:
                    signal.raise_signal(signal.SIGTERM)
        except Preempted:
            pass

    assert [(event.kind, event.step) for event in events if event.kind != "backed_up"] == [
        *[("started", 0), ("saved", 2), ("saved", 4)],
        *[("started", 4), ("saved", 6), ("saved", 7), ("preempted", 7)],
    ]
    copied = {event.step for event in events if event.kind == "backed_up"}
    assert {2, 4, 7} <= copied <= {saved.step for saved in checkpoints(tmp_path / "backup")}
    assert events[0].checkpoint is None and events[-1].kind == "preempted"
    assert all(event.checkpoint.step == event.step for event in events[1:])
    assert [e.checkpoint for e in events if e.kind == "saved"] == checkpoints(tmp_path / "run")
    assert all(event.seconds > 0 for event in events)
    assert all(event.stall_seconds > 0 for event in events if event.kind == "saved")


def test_a_loop_written_by_hand_gets_events_too_and_a_failed_save_is_one(gcs, proxy_for):
    events, proxy = [], proxy_for(gcs)
    with job(proxy.location, tuning=HASTY, on_event=lambda e: events.append((e.kind, e.step))) as ckpt:
        ckpt.restore({})
        ckpt.save(1, {})
        assert events == [("started", 0), ("saved", 1)]
        proxy.on("write", "manifests/", faults.status(403))
        ckpt.save_async(2, {})
        with pytest.raises(cloudckpt.StorageError):
            ckpt.wait()
        assert events[2:] == [("save_failed", 2)]


def test_a_callback_that_fails_is_logged_and_costs_no_save(tmp_path, caplog):
    list(Checkpointer(tmp_path, every=1, on_event=lambda event: 1 / 0).loop({}, 3))
    assert [saved.step for saved in checkpoints(tmp_path)] == [1, 2, 3]
    assert caplog.text.count("on_event failed") == 4
    with pytest.raises(ConfigError, match="on_event is a str"):
        Checkpointer(tmp_path, on_event="print")


def watch_on_a_rank(rank, folder):
    events = []
    ckpt = Checkpointer(folder, on_event=lambda event: events.append(event.kind))
    early = ckpt.run_id if rank == 1 else None
    ckpt.restore({})
    list(ckpt.loop({}, 2))
    return early, ckpt.run_id, events


def test_only_rank_0_gets_events_and_any_rank_alone_gets_the_run_id(tmp_path):
    (_, run_id, events), (early, late, none) = launch(2, watch_on_a_rank, tmp_path)
    assert (events, none) == (["started", "saved"], [])
    assert early == late == run_id


def test_the_run_id_is_the_same_for_all_who_ask_and_on_a_wiped_disk(location, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (run_id,) = set(pool.map(lambda _: job(location).run_id, range(4)))
    with job(location) as ckpt:
        assert ckpt.resumed is None and list(ckpt.loop({}, 1)) == [0]
        assert ckpt.run_id == run_id

    first = Checkpointer(tmp_path / "disk", backup=tmp_path / "backup")
    other = first.run_id
    list(first.loop({}, 1))
    assert Checkpointer(tmp_path / "new disk", backup=tmp_path / "backup").run_id == other != run_id


def test_asking_for_the_run_id_fences_no_job(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.restore({})
        run_id = Checkpointer(tmp_path).run_id  # between the job's restore and its claim
        ckpt.save(1, {})
        files = set(tmp_path.rglob("*"))
        assert Checkpointer(tmp_path).run_id == ckpt.run_id == run_id
        assert set(tmp_path.rglob("*")) == files
        ckpt.save(2, {})


def test_resumed_is_what_the_whole_state_came_from(tmp_path):
    list(Checkpointer(tmp_path, every=1).loop({"a": 0}, 2))
    first, second = checkpoints(tmp_path)
    ckpt, state = Checkpointer(tmp_path), {"a": 0}
    ckpt.restore(state, 1, only="a")
    assert ckpt.resumed is None
    for _ in ckpt.loop(state, 3):
        assert ckpt.resumed == second
        ckpt.restore(state, 1)
        assert ckpt.resumed == first
        break


def test_a_progress_bar_knows_how_much_remains(tmp_path):
    def total(loop):
        bar = tqdm(loop, disable=False)
        return bar.total, len(list(bar))

    assert [total(Checkpointer(tmp_path / "a").loop({}, n)) for n in (3, 5, 5, 2)] == [
        (3, 3),
        (2, 2),
        (0, 0),
        (0, 0),
    ]
    assert [total(Checkpointer(tmp_path / "b").epochs({}, [1], n)) for n in (1, 3)] == [(1, 1), (2, 2)]
    endless = Checkpointer(tmp_path / "c").loop({})
    assert endless and tqdm(endless).total is None
    assert not (tmp_path / "c").exists()


def test_a_progress_bar_cannot_hide_an_error_of_the_start(tmp_path):
    class Broken(dict):
        def items(self):
            if self:
                raise TypeError("broken")
            return super().items()

    state = Broken()
    loop = Checkpointer(tmp_path).loop(state, 3)
    state["value"] = 1
    bar = tqdm(loop)
    with pytest.raises(TypeError, match="broken"):
        list(bar)


def test_metadata_is_stored_with_each_checkpoint_as_it_was_given(tmp_path):
    given = {
        "git": "ab12",
        "note": "größer",
        "data": Path("/data"),
        "config": OmegaConf.create({"sizes": [1, 2.5]}),
    }
    ckpt = Checkpointer(tmp_path / "run", backup=tmp_path / "backup", metadata=given)
    given["git"] = "changed"
    list(ckpt.loop({}, 1))
    list(Checkpointer(tmp_path / "run", backup=tmp_path / "backup").loop({}, 2))
    expected = {"git": "ab12", "note": "größer", "data": "/data", "config": {"sizes": [1, 2.5]}}
    for place in ("run", "backup"):
        assert [saved.metadata for saved in checkpoints(tmp_path / place)] == [expected, {}]


def test_metadata_of_a_config_and_of_the_script_are_merged(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"uri": str(tmp_path / "run"), "metadata": {"Team-Name": "a", "git": None}}))
    saved = Checkpointer.from_config(config, metadata={"git": "ab12"}).save(1, {})
    assert saved.metadata == {"Team-Name": "a", "git": "ab12"}


def endless():
    value = []
    value += [value, value]
    return {"a": value}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("ab12", "is a str"),
        ({"a": [torch.ones(1)]}, r"metadata\['a'\]\[0\] is a Tensor"),
        ({1: 2}, "keys are text"),
        ({"a": float("nan")}, "JSON"),
        ({"a": "\ud800"}, "JSON"),
        ({"a": "x" * 20_000}, "16384 bytes"),
        ({"a": range(10**12)}, "16384 bytes"),
        (endless(), "16 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metadata_that_is_not_small_json_is_refused_at_once(tmp_path, metadata, message):
    with pytest.raises(ConfigError, match=message):
        Checkpointer(tmp_path, metadata=metadata)
