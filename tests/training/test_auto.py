"""`every="auto"`. `python -m tests.training.test_auto` prints the simulated months."""

import math
import random
import re
import signal
from contextlib import suppress

import pytest
from msgspec.structs import replace

import cloudckpt
from cloudckpt import Checkpointer, Preempted
from cloudckpt._format.records import Summary
from cloudckpt._repository.run_writer import inherit_failure_statistics
from cloudckpt._training.schedule import compute_optimal_interval

HOUR = 3600
MONTH = 30 * 24 * HOUR


class Costly:
    """A value that takes `seconds` to save."""

    def __init__(self, skip_time, seconds):
        self.state_dict, self.load_state_dict = lambda: skip_time(seconds) or {}, lambda state: None


@pytest.fixture
def launch(tmp_path, skip_time, caplog):
    """Runs so many steps of a minute, and returns the intervals that were logged."""
    caplog.set_level("INFO", "cloudckpt")

    def run(minutes, *, cost=8, preempted=False, **settings):
        caplog.clear()
        settings = {"every": "auto", "keep_last": 99} | settings
        with Checkpointer(tmp_path, **settings) as ckpt, suppress(ZeroDivisionError):
            for count, _ in enumerate(ckpt.loop({"costly": Costly(skip_time, cost)}), 1):
                ckpt.wait()
                skip_time(60)
                if count == minutes and preempted:
                    signal.raise_signal(signal.SIGTERM)
                elif count == minutes:
                    raise ZeroDivisionError  # a crash
        return [int(seconds) for seconds in re.findall(r"saving every (\d+) s", caplog.text)]

    return run


def test_it_measures_an_early_save_and_then_keeps_to_the_interval_that_it_logs(launch, tmp_path):
    (interval,) = launch(21)
    assert interval == pytest.approx(math.sqrt(2 * 8 * 4 * HOUR), rel=0.1)
    first, second, third = (checkpoint.step for checkpoint in cloudckpt.checkpoints(tmp_path))
    assert first == 1
    assert 60 * (third - second) == pytest.approx(interval, abs=70)  # saves fall between steps


def test_crashes_shorten_the_interval(launch):
    first = launch(12)[0]
    for _ in range(3):
        later = launch(12)[0]
    assert later == pytest.approx(first / 2, rel=0.15)


def test_preemptions_that_end_in_a_save_do_not(launch, caplog):
    for _ in range(4):
        with pytest.raises(Preempted):
            launch(12, preempted=True)
    assert re.search(r"saving every 5\d\d s.*after 0 in", caplog.text)


def test_it_warns_if_nothing_prunes(launch, caplog):
    launch(1)
    assert "Set keep_last" not in caplog.text
    launch(1, keep_last=None, every=" Auto ")
    assert caplog.text.count("Set keep_last") == 1


def lost_share(lives, cost, upload, fixed=None):
    """The share of a month that goes into saves, or is trained and then lost.

    Each life is its length, and whether it ends with a save that fits the notice. A save takes `cost` from
    training and commits `upload` seconds later. Without a `fixed` interval, the product chooses.
    """
    latest, lost = None, 0.0
    for number, (life, ends_saved) in enumerate(lives, 1):
        known, began, safe = inherit_failure_statistics(latest, number), 0.0, 0.0

        def summary(at, preempted=False, known=known, number=number):
            experience = replace(known, uptime=known.uptime + at, save_cost=cost)
            fields = {"launch": number, "preempted": preempted, "failure_statistics": experience}
            return Summary(id="0" * 16, step=0, generation=1, created=0, **fields)

        if fixed:
            period = max(fixed, cost + upload)
            saves = max(0, (life - cost - upload) // period)
            safe = saves * period + cost * bool(saves)
        else:
            saves, began = 0, compute_optimal_interval(known)
            while began + cost + upload <= life:
                saves, safe, latest = saves + 1, began + cost, summary(began)
                began += max(compute_optimal_interval(latest.failure_statistics), cost + upload)
        lost += saves * cost + (0 if ends_saved else life - safe)
        latest = summary(life, preempted=True) if ends_saved else latest
    return lost / sum(life for life, _ in lives)


# The seconds that a save takes from training, the seconds until it commits, and how often it fits a notice.
STATES = {
    "small": (0.1, 2, 0.8),
    "small, no notice": (0.1, 2, 0),
    "large": (5, 300, 0),
    "blocking": (120, 0, 0),
}


def month(state, hours, seed):
    """What "auto" loses, and what the fixed interval that suits this very month best loses."""
    cost, upload, fits = STATES[state]
    chance, lives = random.Random(seed), []
    while sum(life for life, _ in lives) < MONTH:
        lives.append((chance.expovariate(1 / (hours * HOUR)), chance.random() < fits))
    fixed = min(lost_share(lives, cost, upload, 2 ** (power / 4)) for power in range(8, 64))
    return lost_share(lives, cost, upload), fixed


@pytest.mark.parametrize("hours", [1, 6, 24])
@pytest.mark.parametrize("state", STATES)
def test_in_a_month_of_preemptions_it_loses_little_more_than_the_best_fixed_interval(state, hours):
    auto, fixed = map(sum, zip(*(month(state, hours, seed) for seed in range(2)), strict=True))
    assert auto <= 1.2 * fixed


if __name__ == "__main__":
    for state in STATES:
        for hours in (1, 6, 24):
            months = [month(state, hours, seed) for seed in range(20)]
            auto, fixed = (sum(shares) / len(months) for shares in zip(*months, strict=True))
            worst = max(one / other for one, other in months)
            print(f"{state}, {hours} h: {auto:.2%} / {fixed:.2%} = {auto / fixed:.2f}; at worst {worst:.2f}")
