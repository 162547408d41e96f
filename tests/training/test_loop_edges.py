"""What is saved at a `break`, an early `report` and a NaN, and what a launch must not ignore."""

import copy
import itertools
import math
import shutil
import signal
import sys
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from tqdm import tqdm

import cloudckpt
from cloudckpt import Checkpointer, ConfigError
from cloudckpt._engine import save_operation


def create_state(optimizer_type=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    return {"model": model, "optimizer": optimizer_type(model.parameters(), lr=0.1, **options)}


def train_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 2)).square().mean().backward()
    state["optimizer"].step()


def list_steps(uri):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)]


def assert_saved(uri, weights, which="latest"):
    torch.testing.assert_close(cloudckpt.load(uri, which)["model"], weights, rtol=0, atol=0)


def assert_resumes_exactly(uri, step_count, **options):
    expected = create_state(**options)
    for _ in range(step_count):
        train_step(expected)
    state = create_state(**options)
    for _ in Checkpointer(uri).loop(state, step_count):
        train_step(state)
    assert_saved(uri, expected["model"].state_dict())


WRAPPERS = {
    "plain": lambda loop: loop,
    "tqdm": tqdm,
    "disabled tqdm": lambda loop: tqdm(loop, disable=True),
    "enumerate": enumerate,
    "tqdm of enumerate": lambda loop: tqdm(enumerate(loop)),
    "generator": lambda loop: (step for step in loop),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("uses_with", [False, True])
def test_break_saves_before_the_code_after_the_loop(tmp_path, wrapper, uses_with):
    state, counter, checkpointer = create_state(), itertools.count(1), Checkpointer(tmp_path)
    with checkpointer if uses_with else nullcontext():
        iterable = WRAPPERS[wrapper](checkpointer.loop(state, 9))
        for _ in iterable:
            train_step(state)
            if next(counter) == 3:
                break
        nn.init.zeros_(state["model"][0].weight)
    assert list_steps(tmp_path) == [3]
    checkpointer.close()
    assert_resumes_exactly(tmp_path, 5)


def test_return_saves_and_stop_is_permanent(tmp_path):
    def train(state):
        with Checkpointer(tmp_path) as checkpointer:
            for step in checkpointer.loop(state, 9):
                train_step(state)
                for attempt in range(2):
                    if step == 2:
                        checkpointer.stop()
                        return step + attempt
        return None

    assert [train(create_state()), train(create_state())] == [2, None]
    assert [(each.step, each.final) for each in cloudckpt.checkpoints(tmp_path)] == [(3, True)]


OPTIMIZERS = [{}, {"fused": True}, {"optimizer_type": torch.optim.SGD, "fused": True}]


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_break_at_the_top_does_not_count_its_step(tmp_path, options):
    for _ in range(2):
        state = create_state(**options)
        for step in Checkpointer(tmp_path).loop(state, 9):
            if step == 3:
                print("out of time")
                break
            train_step(state)
    assert list_steps(tmp_path) == [3, 3]
    assert_resumes_exactly(tmp_path, 5, **options)


@pytest.mark.parametrize("wrapper", [iter, tqdm])
@pytest.mark.parametrize("is_at_top", [False, True])
def test_relaunch_continues_from_a_time_limit(tmp_path, wrapper, is_at_top):
    def break_at_top(state, loop, deadline):
        for _ in wrapper(loop):
            if time.time() > deadline:
                print("out of time")
                break
            train_step(state)
            deadline = 0

    def return_at_end(state, loop, deadline):
        for step in wrapper(loop):
            train_step(state)
            deadline = 0
            if step >= 0 and time.time() > deadline:
                return step
        return None

    for _ in range(3):
        state = create_state()
        (break_at_top if is_at_top else return_at_end)(state, Checkpointer(tmp_path).loop(state, 9), math.inf)
    assert list_steps(tmp_path) == [1, 2, 3]
    assert_resumes_exactly(tmp_path, 5)


def test_relaunch_reaches_the_same_early_stop(tmp_path):
    for _ in range(2):
        state = create_state()
        for step in Checkpointer(tmp_path).loop(state, 9):
            train_step(state)
            if step == 2 or time.time() > math.inf:
                break
    assert list_steps(tmp_path) == [3, 3]


def break_on_flag(state, loop):
    is_converged = False
    for step in loop:
        if is_converged:
            break
        train_step(state)
        is_converged = step >= 2


def take_until_flag(state, loop):
    is_converged = False
    for step in itertools.takewhile(lambda _: not is_converged, loop):  # noqa: B023
        train_step(state)
        is_converged = step >= 2


def generate_until_flag(state, loop):
    def generate_steps(iterator):
        while not is_converged:
            yield next(iterator)

    is_converged, steps = False, generate_steps(iter(loop))
    del loop
    for step in steps:
        train_step(state)
        is_converged = step >= 2


def break_on_simulated_time(state, loop):
    for step in loop:
        train_step(state)
        sample = SimpleNamespace(time=step)
        if sample.time >= 2:
            break


@pytest.mark.parametrize(
    "train", [break_on_flag, take_until_flag, generate_until_flag, break_on_simulated_time]
)
def test_relaunch_does_not_train_beyond_an_early_stop(tmp_path, train):
    for _ in range(2):
        state = create_state()
        train(state, Checkpointer(tmp_path, every=2).loop(state, 9))
    assert max(list_steps(tmp_path)) == 3


def test_relaunch_skips_a_time_limit_whose_block_changes_the_state(tmp_path):
    state = create_state()
    for _ in Checkpointer(tmp_path).loop(state, 9):
        train_step(state)
        if time.time() > 0:
            print(state["model"](torch.randn(4, 2)))
            break
    assert list_steps(tmp_path) == [1]
    assert_resumes_exactly(tmp_path, 3)


def test_relaunch_repeats_a_step_that_a_time_limit_interrupts(tmp_path):
    for _ in range(2):
        state = create_state()
        for _ in Checkpointer(tmp_path).loop(state, 9):
            train_step(state)
            if time.time() > 0:
                break
            torch.rand(1)
    assert list_steps(tmp_path) == [1, 1]


@pytest.mark.parametrize("wrapper", [zip, lambda steps, batches: (next(batches) for _ in steps)])
def test_break_at_the_top_loses_no_fetched_batch(tmp_path, wrapper):
    def train(last_batch):
        batches, seen = cloudckpt.Batches("abcd"), []
        for item in wrapper(Checkpointer(tmp_path).loop({"batches": batches}, 4), batches):
            if item[-1] == last_batch:
                break
            seen.append(item[-1])
        return seen

    assert [train("c"), train(None)] == [list("ab"), list("abcd")]


def take_three(loop):
    counter = itertools.count()
    return itertools.takewhile(lambda _: next(counter) < 3, loop)


# Each ends the loop after three steps.
CONSUMERS = {
    "loop first": lambda loop: zip(loop, "abc", strict=False),
    "loader first": lambda loop: zip("abc", loop, strict=False),
    "zip of tqdm": lambda loop: zip(tqdm(loop), "abc", strict=False),
    "tqdm of zip": lambda loop: tqdm(zip("abc", loop, strict=False)),
    "islice": lambda loop: itertools.islice(loop, 3),
    "tqdm of islice": lambda loop: tqdm(itertools.islice(loop, 3)),
    "takewhile": take_three,
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_loop_that_its_consumer_ends_is_saved(tmp_path, consumer):
    for _ in range(2):
        state = create_state()
        for _ in CONSUMERS[consumer](Checkpointer(tmp_path).loop(state, 9)):
            train_step(state)
        assert_saved(tmp_path, state["model"].state_dict())
    assert list_steps(tmp_path) == [3, 3]
    assert_resumes_exactly(tmp_path, 8)


@pytest.mark.parametrize("wrapper", [iter, tqdm])
def test_relaunch_continues_after_islice(tmp_path, wrapper):
    for _ in range(2):
        state = create_state()
        for _ in wrapper(itertools.islice(Checkpointer(tmp_path).loop(state, 9), 3)):
            train_step(state)
    assert list_steps(tmp_path) == [3, 6]
    assert_resumes_exactly(tmp_path, 8)


@pytest.mark.parametrize("uses_next", [False, True])
def test_exception_that_a_generator_catches_commits_nothing(tmp_path, uses_next):
    def train_with_for(loop):
        with suppress(KeyboardInterrupt):
            for step in loop:
                state["model"](torch.randn(4, 2))  # updates only the buffers
                if step == 2:
                    raise KeyboardInterrupt
                train_step(state)
                yield step

    def train_with_next(loop):
        with suppress(KeyboardInterrupt):
            while (step := next(loop)) < 2:
                train_step(state)
                yield step
            train_step(state)
            raise KeyboardInterrupt

    state = create_state()
    for _ in (train_with_next if uses_next else train_with_for)(Checkpointer(tmp_path).loop(state, 9)):
        pass
    assert list_steps(tmp_path) == []


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_exception_under_a_consumer_commits_nothing(tmp_path, consumer):
    state = create_state()
    loop = Checkpointer(tmp_path).loop(state, 9)
    try:
        for _ in CONSUMERS[consumer](loop):
            train_step(state)
            raise ValueError
    except ValueError:
        pass
    assert list_steps(tmp_path) == []


def test_loop_can_start_again_after_its_loader_has_raised(tmp_path):
    state, checkpointer = create_state(), Checkpointer(tmp_path)
    with pytest.raises(ZeroDivisionError):
        for _ in zip(checkpointer.loop(state, 9), map(divmod, [1, 1], [1, 0]), strict=False):
            train_step(state)
    assert (list(checkpointer.loop(state, 2)), list_steps(tmp_path)) == ([0, 1], [2])


@pytest.mark.parametrize("total", [3, 9])
def test_consumer_counts_a_step_without_an_update(tmp_path, total):
    state = create_state()
    for index, _ in zip(range(3), Checkpointer(tmp_path).loop(state, total), strict=False):
        if index < 2:
            train_step(state)
    assert [(each.step, each.final) for each in cloudckpt.checkpoints(tmp_path)] == [(3, total == 3)]


def test_relaunch_skips_the_end_of_a_slice(tmp_path):
    state = create_state()
    loop = Checkpointer(tmp_path, every=3).loop(state, 8)
    for _ in range(4):
        for _ in itertools.islice(loop, 2):
            train_step(state)
    assert list_steps(tmp_path) == [2, 3, 6, 8]
    loop.close()
    assert Checkpointer(tmp_path).restore(create_state()).step == 6


def test_one_epoch_for_each_launch(tmp_path):
    state = {"log": []}
    for _ in range(3):
        for epoch, batches in itertools.islice(Checkpointer(tmp_path).epochs(state, "ab", 2), 1):
            state["log"] += [f"{epoch}{batch}" for batch in batches]
    assert state["log"] == ["0a", "0b", "1a", "1b"]
    assert [(each.step, each.final) for each in cloudckpt.checkpoints(tmp_path)] == [(2, False), (4, True)]


def test_return_through_other_blocks_saves(tmp_path):
    def train(state):
        for step in Checkpointer(tmp_path).loop(state, 9):
            with nullcontext():
                try:
                    for attempt in range(2):
                        while attempt:
                            train_step(state)
                            return {"step": step}
                finally:
                    torch.rand(1)
        return None

    train(create_state())
    assert list_steps(tmp_path) == [1]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_exception_commits_nothing_even_if_it_is_caught(tmp_path, wrapper, error):
    state, counter = create_state(), itertools.count()
    with Checkpointer(tmp_path, every=2) as checkpointer, suppress(error):
        iterable = WRAPPERS[wrapper](checkpointer.loop(state, 9))
        for _ in iterable:
            train_step(state)
            if (step := next(counter)) == 2:
                raise error
            if step == 5:
                break
    assert list_steps(tmp_path) == [2]


def test_break_in_an_except_block_commits_nothing(tmp_path, caplog):
    state = create_state()
    with Checkpointer(tmp_path, every=2) as checkpointer:  # it waits for the background save of step 2
        for step in checkpointer.loop(state, 9):
            try:
                train_step(state)
                if step == 2:
                    sys.exit()
            except SystemExit:
                break
    assert "Step 2 did not end" in caplog.text
    assert list(Checkpointer(tmp_path).loop(create_state(), 3)) == [2]


@pytest.mark.parametrize("every", [2, 100])
@pytest.mark.parametrize("break_index", [0, 1, 2])
def test_relaunch_after_a_break_anywhere_in_the_body_is_exact(tmp_path, every, break_index):
    def train(uri, break_at=None):
        state = create_state() | {"count": 0}
        with Checkpointer(uri, every=every, keep_last=1, backup=f"{uri}-backup") as checkpointer:
            for step in checkpointer.loop(state, 6):
                torch.rand(1)
                if (step, 0) == break_at:
                    break
                train_step(state)
                if (step, 1) == break_at:
                    break
                state["count"] += 1
                if (step, 2) == break_at:
                    break
        assert_saved(uri, state["model"].state_dict())
        return state

    expected = train(tmp_path / "expected")
    for step in (3, 3, 5):
        train(tmp_path / "run", (step, break_index))
    shutil.rmtree(tmp_path / "run")
    assert train(tmp_path / "run")["count"] == 6
    assert_saved(tmp_path / "run", expected["model"].state_dict())


def test_relaunch_skips_the_snapshot_of_a_report(tmp_path):
    state, checkpointer = create_state(), Checkpointer(tmp_path, best_metric="loss", every=2)
    for step in checkpointer.loop(state, 9):
        torch.rand(1)
        if step == 3:
            checkpointer.report(loss=1)
        train_step(state)
        if step == 3:
            break
    assert list_steps(tmp_path) == [2, 3, 4]
    assert Checkpointer(tmp_path).restore(create_state()).step == 2
    assert Checkpointer(tmp_path, resume=4).restore(create_state()).step == 4


def test_break_on_nan_does_not_save_corrupted_buffers(tmp_path):
    state = create_state()
    with Checkpointer(tmp_path, every=2) as checkpointer:
        for step in checkpointer.loop(state, 9):
            if step == 3 and state["model"](torch.full((4, 2), math.nan)).isnan().any():
                break
            train_step(state)
    assert list_steps(tmp_path) == [2]


def test_failed_save_raises_at_the_break(tmp_path):
    state = create_state()
    with pytest.raises(cloudckpt.FencedError):
        for _ in Checkpointer(tmp_path).loop(state, 9):
            train_step(state)
            Checkpointer(tmp_path).save(7, {})
            break


def test_break_after_a_preemption_signal_saves_and_exits(tmp_path):
    state = create_state()
    with pytest.raises(cloudckpt.Preempted):
        for _ in Checkpointer(tmp_path).loop(state, 9):
            train_step(state)
            signal.raise_signal(signal.SIGTERM)
            break
    assert list_steps(tmp_path) == [1]


@pytest.mark.parametrize(("exit_at", "step"), [("1b", 5), ("1", 6)])
def test_exit_from_epochs_is_saved_and_the_relaunch_is_exact(tmp_path, exit_at, step):
    def train(exit_at):
        state = create_state() | {"log": []}
        for epoch, batches in Checkpointer(tmp_path).epochs(state, "abc", 3):
            for batch in batches:
                train_step(state)
                state["log"].append(f"{epoch}{batch}")
                if state["log"][-1] == exit_at:
                    return None
            state["log"].append(str(epoch))
            if state["log"][-1] == exit_at:
                break
        return state["log"]

    train(exit_at)
    assert list_steps(tmp_path) == [step]
    assert train(None) == [f"{epoch}{batch}" for epoch in range(3) for batch in ("a", "b", "c", "")]
    assert list_steps(tmp_path) == [step, 9]


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_best_holds_the_weights_at_the_report(tmp_path, options):
    state, weights = create_state(**options), {}
    with suppress(KeyboardInterrupt), Checkpointer(tmp_path, best_metric="loss", every=4) as checkpointer:
        for step in checkpointer.loop(state, 9):
            if step == 4:
                raise KeyboardInterrupt
            weights[step] = copy.deepcopy(state["model"].state_dict())
            checkpointer.report(loss=[3, 4, 1, 2][step])
            train_step(state)
    saved = [(each.step, each.metrics.get("loss")) for each in cloudckpt.checkpoints(tmp_path)]
    assert saved == [(0, 3), (1, None), (2, 1), (3, None), (4, None)]
    assert_saved(tmp_path, weights[2], "best")
    assert_resumes_exactly(tmp_path, 6, **options)


def test_early_report_without_memory_for_a_snapshot_saves_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    state = create_state()
    for step in (checkpointer := Checkpointer(tmp_path, best_metric="loss")).loop(state, 9):
        if step == 1:
            weights = copy.deepcopy(state["model"].state_dict())
            checkpointer.report(loss=1)
            assert list_steps(tmp_path) == [1]
        if step == 3:
            break
        train_step(state)
    assert [each.step for each in cloudckpt.checkpoints(tmp_path) if each.metrics] == [1]
    assert_saved(tmp_path, weights, "best")
    assert_resumes_exactly(tmp_path, 5)


def test_report_in_a_step_without_an_update_is_saved_once(tmp_path):
    state, checkpointer = create_state(), Checkpointer(tmp_path, best_metric="loss")
    for step in checkpointer.loop(state, 3):
        if step == 1:
            checkpointer.report(loss=1)
        else:
            train_step(state)
    assert [(each.step, each.metrics) for each in cloudckpt.checkpoints(tmp_path)] == [
        (2, {"loss": 1}),
        (3, {}),
    ]


def save_values(uri, values, **settings):
    with Checkpointer(uri, **settings) as checkpointer:
        restored = checkpointer.restore(create_parameter(0))
        for step, value in enumerate(values, restored.step + 1 if restored else 1):
            checkpointer.save(step, create_parameter(value))


def create_parameter(value):
    return {"weight": nn.Parameter(torch.tensor([float(value)]))}


def get_resumed_step(uri, **settings):
    return Checkpointer(uri, **settings).restore(create_parameter(0)).step


def test_relaunch_goes_back_before_a_nan(tmp_path):
    save_values(tmp_path / "a", [1, 2, 3, math.nan])
    assert get_resumed_step(tmp_path / "a") == get_resumed_step(tmp_path / "b", init_from=tmp_path / "a") == 3
    assert get_resumed_step(tmp_path / "a", resume=4) == 4
    save_values(tmp_path / "a", [math.nan], resume=1)
    assert get_resumed_step(tmp_path / "a", resume=1) == 1


def test_without_a_finite_checkpoint_nan_is_refused_and_inf_is_resumed(tmp_path):
    save_values(tmp_path / "nan", [math.nan])
    with pytest.raises(cloudckpt.NotFoundError, match="hold NaN"):
        get_resumed_step(tmp_path / "nan")
    save_values(tmp_path / "mask", [-math.inf])
    assert get_resumed_step(tmp_path / "mask") == 1


def test_parameter_that_becomes_inf_is_not_rolled_back(tmp_path):
    save_values(tmp_path, [1, -math.inf])
    save_values(tmp_path, [-math.inf])
    assert (get_resumed_step(tmp_path), get_resumed_step(tmp_path, resume="finite")) == (3, 1)


@pytest.mark.parametrize(("value", "expected_step"), [(math.nan, 2), (-math.inf, 3)])
def test_nan_is_told_from_inf_without_has_nan(tmp_path, monkeypatch, value, expected_step):
    with monkeypatch.context() as patches:  # as in format version 2
        merge = save_operation.merge_finite_results
        patches.setattr(save_operation, "merge_finite_results", lambda r: merge(r)._replace(has_nan=None))
        save_values(tmp_path / "a", [1, 2, value])
    assert get_resumed_step(tmp_path / "b", init_from=tmp_path / "a") == expected_step
    state = create_parameter(0)
    assert list(Checkpointer(tmp_path / "a").loop(state, 4)) == list(range(expected_step, 4))
    assert state["weight"].item() == [1, 2, value][expected_step - 1]


def test_progress_bar_neither_claims_nor_restores(tmp_path):
    state = {"count": 0}
    for _ in Checkpointer(tmp_path).loop(state, 2):
        state["count"] = 7
    state = {}
    bar = tqdm(Checkpointer(tmp_path).loop(state, 5))
    assert (bar.total, state, len(cloudckpt.status(tmp_path).launches)) == (3, {}, 1)
    state["count"] = 0
    assert [state["count"] for _ in bar] == [7, 7, 7]


def test_numbered_subdirectories_are_refused_unless_the_job_wrote_them(tmp_path):
    def write_old_checkpoint(uri):
        (uri / "step_20").mkdir(parents=True)
        (uri / "step_10").mkdir()
        (uri / "step_10/model.pt").write_bytes(b"old")

    write_old_checkpoint(tmp_path / "old")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"step_10.*cloudckpt import"):
            list(Checkpointer(tmp_path / "old").loop({}, 1))
    next(Checkpointer(tmp_path / "own").loop({}, 1))
    write_old_checkpoint(tmp_path / "own")
    assert list(Checkpointer(tmp_path / "own").loop({}, 1)) == [0]


@pytest.mark.parametrize(("key", "value"), [("backup", "nightly"), ("backup", "old/code"), ("every", 10)])
def test_own_key_of_the_script_may_follow_the_section(tmp_path, key, value):
    config = {"lr": 1, "checkpoint": {"uri": tmp_path}, key: value}
    assert Checkpointer.from_config(config).save(1, {}).step == 1


@pytest.mark.parametrize(("key", "value"), [("backup", "s3://bucket/run"), ("keep_every", "5")])
def test_setting_beside_the_section_is_refused_until_the_section_sets_it(tmp_path, key, value):
    config = {
        "checkpoint": {"uri": tmp_path},
        "resume": "weights.pt",
        key: value,
        "lr": 1,
        "best_metric": "f1",
    }
    Checkpointer.from_config({key: "own", "checkpoint": {"uri": tmp_path}}).close()
    Checkpointer.from_config({"checkpoint": {"uri": tmp_path}, "backup": {"hours": 1}}).close()
    with pytest.raises(ConfigError, match=f"'{key}' is beside 'checkpoint'"):
        Checkpointer.from_config(config)
    config["checkpoint"][key] = "none"
    assert Checkpointer.from_config(config).save(1, {}).step == 1
