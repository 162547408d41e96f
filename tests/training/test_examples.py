import re
import subprocess
import sys
from pathlib import Path

import torch

import cloudckpt
from tests.training import jobs
from tests.training.launcher import finish

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder, *arguments):
    finish(jobs.example, str(EXAMPLES / name), folder, *arguments)
    return (folder / "output.txt").read_text()


def test_train_learns_and_resumes_when_run_again(tmp_path):
    first, second = (run("train.py", tmp_path, "--steps", steps) for steps in ("20", "40"))
    (early,), (late,) = re.findall(r"step 20: loss (.*)", first), re.findall(r"step \d+: loss (.*)", second)
    assert float(late) < float(early) < 5
    assert [saved.step for saved in cloudckpt.checkpoints(tmp_path / "runs/train")] == [20, 40]


def test_the_demo_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    demo = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert re.search(
        r"SIGTERM.*Restored.*SIGKILL.*Restored.*equal an uninterrupted run's", demo.stdout, re.DOTALL
    )


def test_epochs_stops_early_for_good_and_ends_with_the_best(tmp_path):
    *epochs, best = run("epochs.py", tmp_path).splitlines()
    losses = [line.split()[-1] for line in epochs]
    assert len(losses) < 100
    assert best.split()[-1] == min(losses) == losses[-4]
    assert run("epochs.py", tmp_path).splitlines() == [best]


def test_an_optimizer_per_module_resumes_exactly(tmp_path):
    for uri, steps in [("broken", "15"), ("broken", "30"), ("unbroken", "30")]:
        run("optimizer_per_module.py", tmp_path, "--uri", uri, "--steps", steps)
    broken, unbroken = (cloudckpt.load(tmp_path / uri)["modules"] for uri in ("broken", "unbroken"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
