"""`request_save`, `request_preemption`, `preemption_signals`, and loops that are not on the main thread."""

import signal
import sys
import threading
import time
from argparse import Namespace

import pytest
import torch
from omegaconf import OmegaConf

import cloudckpt
from cloudckpt import Checkpointer, ConfigError, Preempted
from tests.distributed.jobs import checkpointer, steps
from tests.support.fault_proxy import stall
from tests.training import control_jobs
from tests.training.jobs import wait_until
from tests.training.launcher import Launch


def get_steps(uri):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)]


def call_on_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def call_in_signal_handler(function):
    previous_handler = signal.signal(signal.SIGUSR2, lambda *_: function())
    signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, previous_handler)


def iterate_loop(ckpt):
    yield from ckpt.loop({}, 9)


def iterate_epochs(ckpt):
    for epoch, batches in ckpt.epochs({}, range(3), 3):
        yield from (3 * epoch + index for index in batches)


def iterate_custom_loop(ckpt):
    with ckpt.preemption() as preemption:
        for step in range(9):
            yield step
            preemption.check(step + 1, {})


class CallsOnLoad:
    def __init__(self, function=None):
        self.function = function

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.function()


@pytest.mark.parametrize("call", [call_on_thread, call_in_signal_handler])
@pytest.mark.parametrize("iterate", [iterate_loop, iterate_epochs, iterate_custom_loop])
def test_requests_apply_at_the_end_of_the_step(tmp_path, iterate, call, earlier_handlers):
    ckpt = Checkpointer(tmp_path / "run", backup=tmp_path / "backup")
    with pytest.raises(Preempted):
        for step in iterate(ckpt):
            for _ in range(2 if step in (1, 5) else 0):
                call(ckpt.request_save if step == 1 else ckpt.request_preemption)
    assert get_steps(tmp_path / "run") == [2, 6]
    assert get_steps(tmp_path / "backup")[-1] == 6
    assert cloudckpt.status(tmp_path / "run").launches[-1].outcome == "preempted"
    assert earlier_handlers == []


@pytest.mark.parametrize("during_restore", [False, True])
def test_a_request_before_the_first_step_applies_once(tmp_path, during_restore):
    Checkpointer(tmp_path).save(1, {"value": CallsOnLoad()})
    ckpt = Checkpointer(tmp_path)

    def create_loop(request):
        if not during_restore:
            request()
        return ckpt.loop({"value": CallsOnLoad(request if during_restore else list)}, 4)

    with pytest.raises(Preempted):
        next(create_loop(ckpt.request_preemption))
    assert get_steps(tmp_path) == [1]
    assert list(create_loop(ckpt.request_save)) == [1, 2, 3]
    assert get_steps(tmp_path) == [1, 2, 4]


@pytest.mark.parametrize("preempts", [False, True])
def test_a_request_during_a_background_save_saves_the_newer_step_too(s3, proxy_for, preempts):
    proxy = proxy_for(s3)
    rule = proxy.on("PUT", "data/", stall)
    ckpt, state, exit_codes = checkpointer(proxy.location), {"count": torch.zeros(())}, []
    try:
        for step in ckpt.loop(state, 4):
            state["count"] += 1
            if step == 0:
                ckpt.request_save()
            elif step == 1:
                wait_until(lambda: rule.hits)
                (ckpt.request_preemption if preempts else ckpt.request_save)()
                threading.Timer(0.1, proxy.heal).start()
    except Preempted as error:
        exit_codes.append(error.code)
    assert (steps(s3), exit_codes) == (([1, 2], [143]) if preempts else ([1, 2, 4], []))


def test_a_preemption_request_in_the_last_step_keeps_the_final_save(tmp_path):
    ckpt = Checkpointer(tmp_path)
    with pytest.raises(Preempted):
        for _ in ckpt.loop({}, 1):
            ckpt.request_preemption()
    assert [(saved.step, saved.final) for saved in cloudckpt.checkpoints(tmp_path)] == [(1, True)]


def test_requests_after_the_loop_affect_no_manual_call(tmp_path):
    with Checkpointer(tmp_path / "run", backup=tmp_path / "backup", keep_last=1) as ckpt:
        list(ckpt.loop({}, 2))
        ckpt.request_save()
        ckpt.request_preemption()
        ckpt.save(3, {})
        ckpt.save(4, {}, final=True)
    ckpt.request_preemption()
    assert get_steps(tmp_path / "run") == get_steps(tmp_path / "backup") == [4]


def get_handled_signals(ckpt):
    before = {number: signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGCHLD}}
    with ckpt.preemption():
        return {number for number, handler in before.items() if signal.getsignal(number) != handler}


@pytest.mark.parametrize(
    "value",
    [
        ["SIGHUP", "SIGUSR2"],
        (" hup", "Usr2", "SIGUSR2"),
        {1, int(signal.SIGUSR2)},
        [signal.SIGHUP, signal.SIGUSR2],
        "HUP, USR2",
        OmegaConf.create(["SIGHUP", "SIGUSR2"]),
    ],
)
def test_preemption_signals_replace_the_default_ones(tmp_path, value):
    ckpt = Checkpointer(tmp_path, preemption_signals=value)
    assert get_handled_signals(ckpt) == {signal.SIGHUP, signal.SIGUSR2}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("c.yaml", "preemption_signals: [1, SIGUSR2]", {signal.SIGHUP, signal.SIGUSR2}),
        ("c.yaml", "preemption_signals: 1", {signal.SIGHUP}),
        ("c.yaml", "preemption_signals: none", {signal.SIGTERM, signal.SIGUSR1}),
        ("c.toml", "preemption_signals = []", set()),
        ("c.json", '{"preemption_signals": 1}', {signal.SIGHUP}),
    ],
)
def test_preemption_signals_in_a_config_file(tmp_path, monkeypatch, name, text, expected):
    monkeypatch.setenv("CLOUDCKPT_URI", str(tmp_path / "run"))
    (tmp_path / name).write_text(text)
    assert get_handled_signals(Checkpointer.from_config(tmp_path / name)) == expected


@pytest.mark.parametrize(
    "value",
    [["SIGTREM"], [0], [999], [True], [None], [1.5], [["HUP"]], {"HUP": 1}, b"\1", "KILL", [signal.SIGCHLD]],
)
def test_invalid_preemption_signals_are_rejected(tmp_path, value):
    with pytest.raises(ConfigError, match=r"preemption_signals cannot include .* such as \['SIGTERM'"):
        Checkpointer(tmp_path, preemption_signals=value)


@pytest.mark.parametrize(("name", "expected"), [(None, signal.SIGUSR2), ("HUP", signal.SIGHUP)])
def test_the_default_signals_include_the_one_of_submitit(tmp_path, monkeypatch, name, expected):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    if name:
        monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", name)
    assert get_handled_signals(Checkpointer(tmp_path)) == {signal.SIGTERM, signal.SIGUSR1, expected}


def test_only_a_configured_signal_preempts(tmp_path, earlier_handlers):
    with pytest.raises(Preempted):
        for step in Checkpointer(tmp_path, preemption_signals=["SIGUSR2"]).loop({}, 9):
            signal.raise_signal(signal.SIGUSR2 if step == 2 else signal.SIGTERM)
    assert (get_steps(tmp_path), earlier_handlers) == ([3], [signal.SIGTERM] * 2)


@pytest.mark.parametrize("value", [0.001, "1ms", "24:00:00"])
def test_the_time_limit_of_a_namespace_belongs_to_the_script(tmp_path, value):
    assert list(Checkpointer.from_config(Namespace(uri=tmp_path, time_limit=value)).loop({}, 2)) == [0, 1]
    section = Namespace(uri=tmp_path, time_limit="1ms")
    with pytest.raises(Preempted):
        list(Checkpointer.from_config(Namespace(checkpoint=section, time_limit=value)).loop({}, 9))
    assert get_steps(tmp_path) == [2, 3]


@pytest.fixture
def submitit_events(tmp_path, monkeypatch):
    """Simulate submitit's handler. Record the saved steps at each requeue, and the seconds of each wait."""
    events, sleep = [], time.sleep

    def requeue(*_):
        events.append(get_steps(tmp_path))
        sys.exit(144)

    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(time, "sleep", lambda seconds: (events.append if seconds > 1 else sleep)(seconds))
    previous_handler = signal.signal(signal.SIGUSR2, requeue)
    yield events
    signal.signal(signal.SIGUSR2, previous_handler)


@pytest.mark.parametrize(
    ("schedule", "expected_steps"),
    [
        ({"SIGUSR2": 90, "SIGTERM": 0}, [2]),  # the step outlasts signal_delay_s
        ({"SIGUSR2": 0, "SIGTERM": 90}, [2, 3]),  # the grace period of a preemption starts
        ({"SIGTERM": 30, "SIGUSR2": 60}, [2, 3]),
    ],
)
def test_submitit_requeues_once_and_before_the_save_only_if_sigkill_is_imminent(
    tmp_path, submitit_events, skip_time, schedule, expected_steps
):
    Checkpointer(tmp_path).save(2, {})
    with pytest.raises(SystemExit, match="144"):
        for _ in Checkpointer(tmp_path).loop({}, 9):
            for name, seconds in schedule.items():
                signal.raise_signal(signal.Signals[name])
                skip_time(seconds)
    assert (submitit_events, get_steps(tmp_path)) == ([expected_steps], [2, 3])


def test_the_wait_for_the_signal_of_submitit_counts_from_sigterm(tmp_path, submitit_events, skip_time):
    with pytest.raises(Preempted):
        for _ in Checkpointer(tmp_path).loop({}, 9):
            signal.raise_signal(signal.SIGTERM)
            skip_time(25)
    assert (submitit_events, get_steps(tmp_path)) == ([], [1])


def test_a_loop_in_a_preemption_block_requeues_without_a_wait(tmp_path, submitit_events):
    with pytest.raises(SystemExit, match="144"), Checkpointer(tmp_path) as ckpt, ckpt.preemption():
        for _ in ckpt.loop({}, 9):
            signal.raise_signal(signal.SIGUSR2)
    assert submitit_events == [[1]]


def test_sigurg_remains_available_to_native_libraries(tmp_path):
    call_on_thread(lambda: list(Checkpointer(tmp_path).loop({}, 1)))
    assert (get_steps(tmp_path), signal.getsignal(signal.SIGURG)) == ([1], signal.SIG_DFL)


def test_a_loop_on_another_thread_saves_before_the_previous_handler_runs(tmp_path, caplog):
    steps_at_handler, exit_codes = [], []

    def handle_signal(*_):
        steps_at_handler.append(get_steps(tmp_path))

    def train():
        try:
            control_jobs.train_until_sigterm(tmp_path)
        except Preempted as error:
            exit_codes.append(error.code)

    signal.signal(signal.SIGTERM, handle_signal)
    call_on_thread(train)
    assert (steps_at_handler, exit_codes) == ([[3]], [143])
    assert signal.getsignal(signal.SIGTERM) is handle_signal
    assert "main thread only" not in caplog.text


@pytest.mark.parametrize(("joins", "expected_status"), [(True, 143), (False, -signal.SIGTERM)])
def test_sigterm_to_a_loop_on_another_thread_saves_and_ends_the_process(tmp_path, joins, expected_status):
    with Launch(control_jobs.train_on_thread, tmp_path, joins) as job:
        assert job.status() == expected_status
    assert get_steps(tmp_path) == [3]
    assert "joined" not in job.events
