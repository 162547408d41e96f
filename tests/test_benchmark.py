"""The benchmark's harness works. No test here judges a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report, results, states

ROOT = Path(__file__).parent.parent


def test_rows_are_measured_and_reported(tmp_path):
    results_path = tmp_path / "results.json"
    arguments = [
        "--quick",
        "--rows",
        "sink",
        "--contenders",
        "cloudckpt,bare-sockets",
        "--results",
        results_path,
    ]
    command = [sys.executable, "-m", "benchmarks", *arguments]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    for name in ("cloudckpt", "bare-sockets"):
        assert json.loads(results_path.read_text())["sink"]["contenders"][name]["samples"]["save"]["seconds"]
        assert f"| {name} | 1 |" in printed


def test_one_wrong_bit_of_a_restored_state_is_noticed():
    state = states.build_state("tiny", 1, "cpu")
    states.fill_state(state, 1)
    states.verify_state(state, 1)
    state["model"][0].detach().numpy().view("uint8")[5] ^= 1
    with pytest.raises(ValueError, match="differs from what was saved"):
        states.verify_state(state, 1)


def test_the_published_figures_are_those_of_the_samples():
    published = results.read_results(ROOT / "benchmarks/results.json")
    advice = "Run python -m benchmarks --report."
    assert report.format_markdown(published) in (ROOT / "docs/performance.md").read_text(), advice
    assert report.format_headline(published) in (ROOT / "README.md").read_text(), advice
