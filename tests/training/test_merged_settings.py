"""A relaunch trains with the settings that its user changed, and with the state that training left."""

import argparse
import dataclasses
import enum
import json
import subprocess
import sys
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler as schedulers

import cloudckpt
from cloudckpt import Checkpointer, MismatchError
from cloudckpt._engine.monitoring import IMPORT_ENVIRONMENT
from tests.distributed.jobs import launch

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def build_state(lr=0.1, build_scheduler=None, **options):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": build_scheduler and build_scheduler(optimizer),
    }


def get_rate(state):
    return float(state["optimizer"].param_groups[0]["lr"])


def run_step(state):
    rate = get_rate(state)
    state["model"](torch.ones(1)).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    scheduler = state["scheduler"]
    for member in scheduler if isinstance(scheduler, list) else filter(None, [scheduler]):
        member.step(*[1.0] * isinstance(member, schedulers.ReduceLROnPlateau))
    return rate


def train(uri, state, step_count, **options):
    """Return the learning rate of each step."""
    return [run_step(state) for _ in Checkpointer(uri, **options).loop(state, step_count)]


def run_loop(uri, state, step_count, update=lambda state: None):
    for _ in Checkpointer(uri).loop(state, step_count):
        update(state)
    return state


def build_warmup_and_cosine(optimizer, length):
    members = [
        schedulers.LinearLR(optimizer, total_iters=length // 4),
        schedulers.CosineAnnealingLR(optimizer, length),
    ]
    return schedulers.SequentialLR(optimizer, members, [length // 4])


def compute_linear_decay(step, length):
    return 1 - step / length


class SchedulerWrapper:
    def __init__(self, optimizer, length):
        self.scheduler = schedulers.PolynomialLR(optimizer, length)
        self.step = self.scheduler.step

    def state_dict(self):
        return {"inner": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state["inner"])


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "step": lambda optimizer, length: schedulers.StepLR(optimizer, length // 4),
    "milestones": lambda optimizer, length: schedulers.MultiStepLR(optimizer, [length // 4, length // 3]),
    "restarts": lambda optimizer, length: schedulers.CosineAnnealingWarmRestarts(optimizer, length // 4, 2),
    "one_cycle": lambda optimizer, length: schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "sequential": build_warmup_and_cosine,
    "chained": lambda optimizer, length: schedulers.ChainedScheduler(
        [schedulers.LinearLR(optimizer, total_iters=length), schedulers.ExponentialLR(optimizer, 0.9)]
    ),
    "two": lambda optimizer, length: [
        schedulers.StepLR(optimizer, 2),
        schedulers.PolynomialLR(optimizer, length),
    ],
    "partial": lambda optimizer, length: schedulers.LambdaLR(
        optimizer, partial(compute_linear_decay, length=length)
    ),
    "wrapped": SchedulerWrapper,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_relaunch_follows_the_schedule_of_its_own_arguments(tmp_path, name):
    start = 0
    for lr, length, end in [(0.1, 12, 4), (0.1, 24, 7), (0.03, 24, 9), (0.03, 24, 10), (0.2, 16, 13)]:
        build_scheduler = partial(lambda optimizer, length: SCHEDULES[name](optimizer, length), length=length)
        reference, state = build_state(lr, build_scheduler), build_state(lr, build_scheduler)
        expected = [run_step(reference) for _ in range(end)]
        assert train(tmp_path, state, end) == expected[start:]
        assert state["optimizer"].param_groups[0]["betas"] == reference["optimizer"].param_groups[0]["betas"]
        start = end


@pytest.mark.parametrize("build_scheduler", [None, partial(schedulers.ExponentialLR, gamma=0.5)])
def test_tensor_learning_rate_changes_in_place(tmp_path, build_scheduler):
    train(tmp_path, build_state(torch.tensor(0.5), build_scheduler), 2)
    state = build_state(torch.tensor(0.25), build_scheduler)
    assert train(tmp_path, state, 3) == [0.0625 if build_scheduler else 0.25]
    assert isinstance(state["optimizer"].param_groups[0]["lr"], torch.Tensor)


def test_plateau_keeps_its_reductions_and_counters(tmp_path):
    plateau = partial(schedulers.ReduceLROnPlateau, factor=0.5, patience=0)
    assert train(tmp_path, build_state(1.0, plateau), 3) == [1, 1, 0.5]
    assert train(tmp_path, build_state(4.0, plateau), 5) == [1, 0.5]
    assert train(tmp_path, build_state(4.0, partial(plateau, patience=9)), 7) == [0.25, 0.25]
    assert train(tmp_path, build_state(1.0, partial(plateau, min_lr=0.125)), 8) == [0.125]


def test_other_option_keeps_a_rate_that_training_assigned(tmp_path):
    build_scheduler = partial(schedulers.StepLR, step_size=100)
    state = build_state(0.1, build_scheduler)
    run_loop(tmp_path, state, 1, lambda _: state["optimizer"].param_groups[0].update(lr=0.07))
    state = build_state(0.1, build_scheduler, weight_decay=0.5)
    assert train(tmp_path, state, 2) == [0.07]
    assert state["optimizer"].param_groups[0]["weight_decay"] == 0.5


def test_new_rate_replaces_an_initial_rate_that_the_checkpoint_overwrote(tmp_path):
    """Release 1.1 stored a changed rate as an initial value, and trained on with the previous one."""

    def overwrite_rate(state):
        state["optimizer"].param_groups[0].update(lr=2.0, initial_lr=4.0)
        state["scheduler"].load_state_dict({"base_lrs": [4.0], "last_epoch": 1})

    decay = partial(schedulers.ExponentialLR, gamma=0.5)
    run_loop(tmp_path, build_state(8.0, decay), 1, overwrite_rate)
    assert train(tmp_path, build_state(1.0, decay), 2) == [0.5]


def test_new_function_keeps_a_base_rate_that_training_assigned(tmp_path):
    def build(length):
        function = partial(compute_linear_decay, length=length)
        return build_state(1.0, partial(schedulers.LambdaLR, lr_lambda=function))

    def lower_rate(state):
        state["scheduler"].base_lrs = [0.5]
        run_step(state)

    run_loop(tmp_path, build(2), 1, lower_rate)
    assert train(tmp_path, build(4), 3) == [0.375, 0.25]


def test_launch_that_never_saved_is_not_the_base(tmp_path):
    train(tmp_path, build_state(0.1), 1)
    Checkpointer(tmp_path).restore(build_state(0.2))
    assert train(tmp_path, build_state(0.2), 2) == [0.2]
    assert train(tmp_path, build_state(0.1), 3) == [0.1]


def test_schedulers_with_different_step_counts_follow_only_a_new_rate(tmp_path):
    def build_pair(optimizer, gamma=0.5):
        return [schedulers.ExponentialLR(optimizer, gamma), schedulers.StepLR(optimizer, 100)]

    run_loop(tmp_path, build_state(1.0, build_pair), 2, lambda state: state["scheduler"][0].step())
    with pytest.raises(MismatchError, match="another number of steps"):
        train(tmp_path, build_state(1.0, partial(build_pair, gamma=0.9)), 3)
    assert train(tmp_path, build_state(2.0, build_pair), 3) == [0.5]


def test_rollback_keeps_the_new_settings_and_logs_once(tmp_path, caplog):
    decay = partial(schedulers.ExponentialLR, gamma=0.5)
    train(tmp_path, build_state(1.0, decay), 2, every=1, keep_last=9)
    state, rates = build_state(8.0, decay), []
    with Checkpointer(tmp_path, keep_last=9) as checkpointer:
        for _ in checkpointer.loop(state, 4):
            rates.append(run_step(state))
            if len(rates) == 1:
                checkpointer.restore(state, 1)
        assert rates == [2, 4, 2, 1]
        checkpointer.restore(state, 2)
    assert get_rate(state) == 2
    assert caplog.text.count("new values apply") == 1


def test_resumed_epoch_keeps_the_new_rate_when_its_prologue_is_undone(tmp_path):
    def train_epoch(state, rates, crash_index=None):
        for _, batches in Checkpointer(tmp_path, every=1).epochs(state, [0, 1, 2, 3], 1):
            state["total"] = 0
            for batch in batches:
                if batch == crash_index:
                    raise KeyError
                state["total"] += 1
                rates.append(run_step(state))

    with pytest.raises(KeyError):
        train_epoch(build_state(0.1) | {"total": 0}, [], crash_index=2)
    train_epoch(build_state(0.2) | {"total": 0}, rates := [])
    assert set(rates) == {0.2}


ONE_CYCLE = partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=20)


@pytest.mark.parametrize(
    ("original", "changed", "step_count", "message"),
    [
        ({}, {"lr": 0.2}, 6, "no step left"),
        ({}, {"weight_decay": 0.5}, 3, "no step left"),
        ({}, {"amsgrad": True}, 8, "amsgrad"),
        (
            {"build_scheduler": ONE_CYCLE},
            {"build_scheduler": partial(ONE_CYCLE, total_steps=4)},
            8,
            "6 steps",
        ),
        (
            {"build_scheduler": schedulers.ReduceLROnPlateau},
            {"build_scheduler": partial(schedulers.ReduceLROnPlateau, mode="max")},
            8,
            "'mode'",
        ),
    ],
)
def test_refusal_leaves_the_run_usable(tmp_path, original, changed, step_count, message):
    train(tmp_path, build_state(**original), 6)
    checkpoints = cloudckpt.checkpoints(tmp_path)
    with pytest.raises(MismatchError, match=message):
        train(tmp_path, build_state(**changed), step_count)
    assert cloudckpt.checkpoints(tmp_path) == checkpoints
    assert train(tmp_path, build_state(**original), 6) == []
    assert len(train(tmp_path, build_state(**original), 7)) == 1


def test_finished_run_has_each_documented_way_to_continue(tmp_path):
    train(tmp_path, build_state(0.1), 1)
    assert list(Checkpointer(tmp_path).loop(build_state(0.2), 1, strict=False)) == []
    assert train(tmp_path, build_state(0.2), 1, resume="none") == [0.2]
    assert train(tmp_path, build_state(0.3), 2) == [0.3]


class Loss(enum.Enum):
    L1 = 1
    L2 = 2


@dataclasses.dataclass(frozen=True)
class FrozenConfig:
    dropout: float
    loss: Loss
    activation: object
    widths: list


class ModelConfig(pydantic.BaseModel):
    dropout: float | None
    loss: Loss
    activation: object
    widths: list


@pytest.mark.parametrize("config_class", [dict, argparse.Namespace, FrozenConfig, ModelConfig])
def test_changed_fields_apply(tmp_path, config_class):
    first = {"dropout": 0.1, "loss": Loss.L1, "activation": "relu", "widths": [1, 2]}
    second = {"dropout": None, "loss": Loss.L2, "activation": "gelu", "widths": [4, 5, 6]}
    for step_count, fields in enumerate([first, second, second, first], 1):
        config = config_class(**fields | {"widths": list(fields["widths"])})
        state = run_loop(tmp_path, {"config": config}, step_count)
        assert state["config"] == config == config_class(**fields)


def build_struct_config(**items):
    config = OmegaConf.create(items)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


@pytest.mark.parametrize(
    "build_config", [dict, argparse.Namespace, lambda **items: OmegaConf.create(items), build_struct_config]
)
def test_added_and_removed_keys_apply(tmp_path, build_config):
    def build_first():
        return build_config(old=1, data={"crop": 3, "flip": True}, clip=None, stages=[{"size": 1}])

    def build_second():
        return build_config(
            new={"a": [1]}, data={"crop": 4}, clip={"norm": 2}, stages=[{"size": 2}, {"size": 3}]
        )

    for step_count, build in enumerate([build_first, build_second, build_second, build_first], 1):
        state = run_loop(tmp_path, {"config": (config := build())}, step_count)
        assert state["config"] is config and config == build()


def test_keys_and_values_that_training_changed_are_restored(tmp_path):
    def update(state):
        state["progress"].pop("warmup")
        state["progress"].update(best=3, epsilon=0.25)

    run_loop(tmp_path, {"progress": {"warmup": 1, "epsilon": 1.0, "limit": 1}}, 1, update)
    with pytest.raises(MismatchError, match=r"was 1\.0 and is now 0\.5, and training has changed it too"):
        run_loop(tmp_path, {"progress": {"warmup": 1, "epsilon": 0.5, "limit": 1}}, 2)
    state = run_loop(tmp_path, {"progress": {"warmup": 2, "epsilon": 1.0, "limit": 2}}, 2)
    assert state["progress"] == {"epsilon": 0.25, "limit": 2, "best": 3}


def test_random_initial_state_that_training_changed_is_restored(tmp_path, caplog):
    run_loop(tmp_path, {"cell": 3, "loss": 2.30417}, 1, lambda state: state.update(cell=4, loss=1.5))
    assert run_loop(tmp_path, {"cell": 7, "loss": 2.2981}, 2) == {"cell": 4, "loss": 1.5}
    assert "['cell'] was 3 and is now 7; training has changed it too" in caplog.text


@pytest.mark.parametrize(
    "read_step",
    [
        lambda uri: cloudckpt.checkpoints(uri)[-1].step,
        lambda uri: cloudckpt.load(uri)["count"],
        lambda uri: Checkpointer(uri).restore({"count": 0}, only="count").step,
    ],
)
def test_values_computed_from_the_checkpoint_are_restored(tmp_path, read_step):
    def build(start):
        config = {"start": start, "steps_left": 9 - start, "seed": 42 + start, "warm": start > 0}
        config |= {
            "epoch": start // 2,
            "tokens_left": (9 - start) * 512,
            "parent": f"s{start}" if start else None,
        }
        cosine = partial(schedulers.CosineAnnealingLR, T_max=9 - start)
        return build_state(0.1, cosine) | {"config": config, "count": 0}

    def run_counted_step(state):
        rates.append(run_step(state))
        state["count"] += 1

    reference, rates = build(0), []
    for end in (2, 4, 7, 7):
        state = run_loop(tmp_path, build(read_step(tmp_path) if rates else 0), end, run_counted_step)
        assert state["config"] == reference["config"]
    assert rates == [run_step(reference) for _ in range(7)]


def test_script_that_lists_its_run_can_still_edit_settings(tmp_path):
    train(tmp_path, build_state(0.1, partial(schedulers.CosineAnnealingLR, T_max=4)), 4)
    assert cloudckpt.checkpoints(tmp_path)
    reference, state = (build_state(0.3, partial(schedulers.CosineAnnealingLR, T_max=8)) for _ in range(2))
    assert train(tmp_path, state, 8) == [run_step(reference) for _ in range(8)][4:]


def test_values_computed_from_the_restart_count_are_restored(tmp_path, monkeypatch):
    for count, step_count in [(0, 1), (1, 2), (2, 3), (2, 3)]:
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(count))
        state = run_loop(tmp_path, {"seed": 42 + count, "incarnation": count}, step_count)
        assert state == {"seed": 42, "incarnation": 0}


# It imports torch once, and forks a launch for each line of its input.
LAUNCHER = """
import json, multiprocessing, os, runpy, sys, torch._dynamo, yaml

for line in sys.stdin:
    sys.argv, variables = json.loads(line)
    if not os.fork():
        os.environ.update(variables)
        multiprocessing.current_process().authkey = os.urandom(32)  # as in a new interpreter
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException as error:
            print(json.dumps(repr(error)), flush=True)
        os._exit(0)
    os.wait()
"""
SCRIPT = """
import json, os, pathlib, sys, torch, yaml
import cloudckpt

random_value = int(os.environ["HOSTNAME"][-1])  # it differs by launch
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
config = yaml.safe_load(pathlib.Path("../common/train.yaml").read_text())
exec(pathlib.Path(options["--overrides"]).read_text(), {}, config)
config |= {"fold": random_value, "width": 8 * int(os.environ["SCALE"]), "data_seed": 42 + random_value}
config |= {"shuffle_seed": int(options["--shuffle-seed"]), "job_id": options["--job-id"]}
config |= {} if random_value else {"created": True}
os.environ["PYTHONHASHSEED"] = os.environ["PL_GLOBAL_DATA_SEED"] = str(config["data_seed"])
pathlib.Path("dump.yaml").write_text(yaml.safe_dump(config))
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=(1 + random_value) / 8)
state = {"optimizer": optimizer, "config": config}
with cloudckpt.Checkpointer("run") as checkpointer:
    list(checkpointer.loop(state, min(1 + random_value, 5)))
print(json.dumps(config | {"lr": optimizer.param_groups[0]["lr"]}), flush=True)
"""


def test_relaunch_in_another_process_applies_only_what_its_inputs_changed(tmp_path):
    def relaunch(index, scale=1):
        variables = {"HOSTNAME": f"node{index}", "MASTER_PORT": f"2950{index}", "SCALE": str(scale)}
        variables |= {"SLURM_JOB_ID": f"71000{index}", "KUBERNETES_SERVICE_HOST": f"node{index}"}
        command = ["train.py", "--password", "guessable", "--overrides", "experiments/small.py"]
        command += ["--shuffle-seed", str(20011 - 3907 * index), "--job-id", f"71000{index}"]
        print(json.dumps([command, variables]), file=launcher.stdin, flush=True)
        return json.loads(launcher.stdout.readline())

    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(SCRIPT)
    (project / "experiments").mkdir()
    (overrides_path := project / "experiments/small.py").write_text("dropout = 0.1")
    (tmp_path / "common").mkdir()
    (config_path := tmp_path / "common/train.yaml").write_text("seed: 42\ndata: a/2026-03-01\nworkers: 4")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], cwd=project, text=True, **pipes) as launcher:
        expected = relaunch(0)
        assert relaunch(1) == expected
        config_path.write_text("seed: 9137\ndata: a/2026-04-01\nworkers: 2")
        expected |= {"seed": 9137, "data": "a/2026-04-01", "workers": 2}
        assert relaunch(2) == expected
        overrides_path.write_text("dropout = 0.2")
        expected["dropout"] = 0.2
        assert relaunch(3) == expected
        expected["width"] = 24  # no input contains it
        assert relaunch(4, scale=3) == expected
        assert relaunch(5, scale=3) == expected  # the run is finished
    files = [path for path in (project / "run").rglob("*") if path.is_file()]
    assert files and not any(b"guessable" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("key", "old", "new"), [("num_workers", 4, 2), ("data", "a/2026-03-01", "a/2026-04-01")]
)
def test_value_that_the_command_assigns_applies(tmp_path, monkeypatch, key, old, new):
    run_loop(tmp_path, {key: old}, 1)
    if key == "data":
        monkeypatch.setitem(IMPORT_ENVIRONMENT, "APP_DATA", new)
    else:
        monkeypatch.setattr(sys, "argv", ["train.py", "--num-workers", str(new)])
    assert run_loop(tmp_path, {key: new}, 1) == {key: new}  # a wrapper may generate it, so it is not refused
    assert run_loop(tmp_path, {key: new}, 2) == {key: new}


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("seed", 20011, 7 * 73),
        ("seed", 20011, 61 * 79),
        ("t0", 1799455334, 1799455391),
        ("run_id", "x7k2mq9z", "p4w8zr1t"),
        ("output_dir", "out/2026-03-01", "out/2026-03-02"),
    ],
)
def test_value_that_a_shell_generates_is_restored(tmp_path, monkeypatch, key, old, new):
    run_loop(tmp_path, {key: old}, 1)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--{key}", str(new)])
    for step_count in (1, 2):
        assert run_loop(tmp_path, {key: new}, step_count) == {key: old}


def test_plain_keys_of_the_state_can_be_added_and_removed(tmp_path, caplog):
    train(tmp_path, build_state() | {"clip": 1.0}, 1)
    for step_count in (2, 3):
        train(tmp_path, state := build_state() | {"ema_decay": 0.99, "config": {"crop": 3}}, step_count)
        assert (state["ema_decay"], state["config"], "clip" in state) == (0.99, {"crop": 3}, False)
    assert caplog.text.count("state['ema_decay'] is new") == caplog.text.count("['clip'] was removed") == 1


@pytest.mark.parametrize("key", ["model", "count", "table"])
def test_renamed_key_with_trained_value_is_refused(tmp_path, key):
    def build():
        return build_state() | {"count": 0, "table": np.zeros(2)}

    run_loop(tmp_path, build(), 1, lambda state: state.update(count=1))
    state = build()
    state["renamed"] = state.pop(key)
    with pytest.raises(MismatchError, match="renamed"):
        run_loop(tmp_path, state, 2)


def test_vocabulary_in_hash_order_is_restored(tmp_path):
    def build(labels):
        return {"by_label": {x: i for i, x in enumerate(labels)}, "by_index": dict(enumerate(labels))}

    for step_count, labels in [(1, "abc"), (2, "cab"), (3, "bac"), (3, "cba")]:
        assert run_loop(tmp_path, build(labels), step_count) == build("abc")


@pytest.mark.parametrize("seed", [43, 9137])
def test_seed_sweep_does_not_share_a_finished_run(tmp_path, seed):
    run_loop(tmp_path, {"config": {"seed": 42}}, 1)
    with pytest.raises(MismatchError, match=f"was 42 and is now {seed}"):
        run_loop(tmp_path, {"config": {"seed": seed}}, 1)


def test_generated_values_are_restored_and_never_refused(tmp_path):
    generated = {
        "t0": (1799455334.2817361, 1799455391.1093752),
        "counter": (1799455334, 1799455391),
        "run_id": ("brisk-otter", "calm-heron"),
        "tag": (str(uuid.UUID(int=2**127 // 3)), str(uuid.UUID(int=2**127 // 7))),
        "label": ("x7k2mq9z", "p4w8zr1t"),
        "seed": (17, 61 * 79),  # a literal would be a chosen seed
        "noise": (0.6394267984578837, 0.025010755222666936),
        "output": ("out/2026-03-01/09-15", "out/2026-03-02/10-41"),
        "scratch": (Path("/scratch/tmpab_kqzwe"), Path("/scratch/tmpzzkqrwle")),
        "world_size": (8, 4),
        "target": ("cuda:0", "cpu"),
        "available": (79 * 2**30 + 4096, 41 * 2**30 + 8192),
        "best_acc": (0.12, 0.09),
        "order": ([2, 0, 1], [1, 2, 0]),
    }

    def build(index, **extra):
        config = argparse.Namespace(**{key: pair[index] for key, pair in generated.items()}, **extra)
        return build_state((0.03187264519, 0.00729184463)[index]) | {"config": config}

    train(tmp_path, build(0, dropout=0.1), 1)
    for step_count, dropout in [(1, 0.1), (2, 0.2), (2, 0.2), (3, 0.2)]:
        train(tmp_path, state := build(1, dropout=dropout), step_count)
        generated["order"] = [2, 0, 1], [1, 2, 0]  # the restore has filled the list in place
        assert state["config"] == build(0, dropout=dropout)["config"]
        assert get_rate(state) == 0.03187264519


@pytest.mark.parametrize("values", [{"seed": (0, 1)}, {"decay": (0.03187264519, 0.00729184463)}])
def test_sweep_value_on_the_command_line_is_a_setting(tmp_path, monkeypatch, values):
    ((key, (first, second)),) = values.items()
    run_loop(tmp_path, {key: first}, 1)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--{key}={second}"])
    with pytest.raises(MismatchError, match=key):
        run_loop(tmp_path, {key: second}, 1)


def test_reader_gets_the_saved_config(tmp_path):
    run_loop(tmp_path, {"config": {"width": 8}}, 1)
    for config, options in [
        ({}, {}),
        (None, {}),
        ({"width": 1}, {"which": 1}),
        ({"width": 1}, {"only": "config"}),
    ]:
        Checkpointer(tmp_path).restore(state := {"config": config}, **options)
        assert state == {"config": {"width": 8}}


def test_objects_that_have_trained_are_not_initial_values(tmp_path):
    state = build_state() | {"bad_epochs": 0}
    train(tmp_path, state, 1)
    state["bad_epochs"] = 3  # as a step after the last save would leave it
    train(tmp_path, state, 2)
    assert state["bad_epochs"] == 0


def build_scaled_state(world_size, **config):
    torch.manual_seed(0)
    cosine = partial(schedulers.CosineAnnealingLR, T_max=40 // world_size - 7)
    config |= {"micro_batch": 65 // world_size, "decay": 0.01 * world_size}
    return build_state(0.1 * world_size**0.5, cosine) | {"config": config}


def train_rank(rank, uri):
    rates = []
    for step_count in (2, 3, 3):  # the later launches have the same world size as their checkpoint
        # Only the first launch must agree on `pid`, since every later one restores it.
        state = build_scaled_state(2, dropout=0.3, pid=10 + rank)
        rates += train(uri, state, step_count)
    return rates, state["config"]


def test_all_ranks_merge_alike_and_keep_what_follows_the_world_size(tmp_path):
    train(tmp_path, build_scaled_state(1, dropout=0.1, pid=1), 1)
    reference = build_scaled_state(1, dropout=0.3, pid=1)
    expected = [run_step(reference) for _ in range(3)][1:], reference["config"]
    assert launch(2, train_rank, tmp_path) == [expected, expected]
