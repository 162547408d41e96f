"""The guide's scripts are read from the page, preempted, relaunched and compared with an unbroken run."""

import contextlib
import itertools
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import cloudckpt
from tests.training.launcher import Launch, finish

GUIDE = (Path(__file__).parents[2] / "docs/guide.md").read_text()


def blocks(heading):
    section = GUIDE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


(SETUP,) = blocks("The example")
STEPS_BEFORE, STEPS = blocks("Convert a step loop")
EPOCHS_BEFORE, EPOCHS = blocks("Convert an epoch loop")


def with_the_loop_of(heading):
    (loop,) = blocks(heading)
    return STEPS.split("for step in")[0] + loop


def script(tell, code, folder, preempt_after=None, rank=None):
    """With `rank`, it is one of two, whose model is wrapped in DDP."""
    os.chdir(folder)
    steps = itertools.count(1)

    def count_step(*_):
        tell("step")
        if next(steps) == preempt_after:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(count_step)
    names = {"__name__": "__main__"}
    exec(SETUP, names)
    if rank is not None:
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
        names["model"] = torch.nn.parallel.DistributedDataParallel(names["model"])
    exec(code, names)


def train(code, folder, preempt_after=None, ranks=(None,)):
    """The exit status of each rank, and the number of steps that the first took."""
    folder.mkdir(exist_ok=True)
    (folder / "group").unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Launch(script, code, folder, preempt_after, rank)) for rank in ranks]
        return [job.status() for job in jobs], jobs[0].events.count("step")


def validation_loss(weights):
    names = {}
    exec(SETUP, names)
    names["model"].load_state_dict(weights)
    return names["validate"]()


@pytest.mark.parametrize("code", [STEPS_BEFORE, EPOCHS_BEFORE], ids=["steps", "epochs"])
def test_a_script_trains_before_its_conversion(code, tmp_path):
    finish(script, code, tmp_path)
    assert validation_loss(torch.load(tmp_path / "model.pt")) < 0.6


@pytest.mark.parametrize(
    ("code", "ranks"),
    [
        pytest.param(STEPS, [None], id="steps"),
        pytest.param(EPOCHS, [None], id="epochs"),
        pytest.param(*blocks("If your loader has workers"), [None], id="workers"),
        pytest.param(
            with_the_loop_of("If your script evaluates before its step"), [None], id="evaluates first"
        ),
        pytest.param(with_the_loop_of("If your script evaluates on rank 0 only"), [0, 1], id="rank 0"),
        pytest.param(with_the_loop_of("If your script fetches a batch ahead"), [None], id="fetches ahead"),
    ],
)
def test_a_converted_script_resumes_exactly_and_keeps_the_weights_that_it_measured(code, ranks, tmp_path):
    statuses, total = train(code, tmp_path / "unbroken", ranks=ranks)
    assert set(statuses) == {0}

    # After 15 steps, the next batch is the short one that ends an epoch.
    launches = [train(code, tmp_path / "broken", steps, ranks) for steps in (15, 55, None)]
    assert [set(statuses) for statuses, _ in launches] == [{143}, {143}, {0}]
    assert sum(steps for _, steps in launches) == total

    broken, unbroken = (tmp_path / name / "runs/demo" for name in ("broken", "unbroken"))
    for which in ("final", "best"):
        weights, expected = (cloudckpt.load(run, which)["model"] for run in (broken, unbroken))
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    reported = min(saved.metrics["val_loss"] for saved in cloudckpt.checkpoints(broken) if saved.metrics)
    assert validation_loss(weights) == pytest.approx(reported)
