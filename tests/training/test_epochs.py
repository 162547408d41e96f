import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import cloudckpt
from cloudckpt import Checkpointer, ConfigError, MismatchError, Preempted, checkpoints
from tests.run.states import HASTY, job
from tests.support import fault_proxy as faults


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.full((3,), index / 10) + torch.rand(3)


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(10))


class Counting:
    """A loader whose own state carries on from epoch to epoch."""

    def __init__(self):
        self.passes = self.offset = 0

    def __iter__(self):
        while self.offset < 5:
            self.offset += 1
            yield torch.full((2, 3), self.passes + self.offset / 10)
        self.passes, self.offset = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stream": lambda: DataLoader(Stream(), 2),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "own state": Counting,
    "persistent workers": lambda: DataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True),
}


def train(folder, seed=0, *, cut=None, loader="shuffled", epochs=3, accumulate=1, leave_at=None, **settings):
    """One launch, which is preempted in its batch number `cut`. It gives what ran, and the state."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": [], "heads": 0}
    events = []
    try:
        with Checkpointer(folder, **settings) as ckpt:
            for epoch, batches in ckpt.epochs(state, LOADERS[loader](), epochs, accumulate=accumulate):
                state["total"], state["heads"] = float(torch.rand(())), state["heads"] + 1
                for index, batch in enumerate(batches, batches.start):
                    if len([event for event in events if event[1] != "end"]) == cut:
                        os.kill(os.getpid(), signal.SIGTERM)
                    events.append((epoch, index))
                    loss = model(batch).square().mean()
                    loss.backward()
                    if (index + 1) % accumulate == 0:
                        optimizer.step()
                        optimizer.zero_grad()
                    state["total"] += loss.item()
                    if index == leave_at:
                        break
                scheduler.step()
                state["totals"].append(state["total"] + float(torch.rand(())))
                events.append((epoch, "end"))
    except Preempted:
        assert cut is not None
    return events, state


def assert_same(one, other):
    torch.testing.assert_close(one["model"].state_dict(), other["model"].state_dict(), rtol=0, atol=0)
    assert (one["totals"], one["heads"]) == (other["totals"], other["heads"])


@pytest.mark.parametrize(
    "job",
    [
        *({"loader": name} for name in LOADERS),
        {"accumulate": 2},  # the last batch of each epoch is left over for the next
        {"accumulate": 2, "loader": "stream"},
        {"leave_at": 2},
        {"leave_at": 2, "loader": "torchdata"},
    ],
    ids=str,
)
def test_a_job_that_is_preempted_at_every_batch_does_what_an_unbroken_one_does(tmp_path, job):
    expected, whole = train(tmp_path / "whole", **job)
    seen = []
    for launch in range(len(expected)):
        events, state = train(tmp_path / "cut", launch, cut=0, **job)
        if not events:
            break
        assert events[0][1] != "end"  # a resumed epoch is never empty
        assert len(events) <= job.get("accumulate", 1) + 1
        seen += events
    assert seen == expected
    assert_same(state, whole)


def test_steps_count_optimizer_steps_and_the_last_is_final(tmp_path):
    train(tmp_path, epochs=2, accumulate=2, every=1)
    assert [(saved.step, saved.final) for saved in checkpoints(tmp_path)] == [
        (n, n == 6) for n in range(1, 7)
    ]
    assert [len(cloudckpt.load(tmp_path, step)["totals"]) for step in range(1, 7)] == [0, 0, 1, 1, 1, 2]


def test_a_finished_job_goes_on_exactly_when_epochs_is_raised(tmp_path):
    _, whole = train(tmp_path / "whole")
    train(tmp_path / "raised", epochs=2)
    assert train(tmp_path / "raised", 1, epochs=2)[0] == train(tmp_path / "raised", 1, epochs=1)[0] == []
    assert_same(train(tmp_path / "raised", 1)[1], whole)


def test_the_batches_stand_in_for_the_loader(tmp_path):
    loader = DataLoader(range(10), 4)
    with Checkpointer(tmp_path) as ckpt:
        for epoch, batches in ckpt.epochs({}, loader, 1):
            assert (epoch, len(batches), batches.dataset, batches.batch_size) == (0, 3, loader.dataset, 4)
            assert torch.cat(list(batches)).tolist() == list(range(10))
            with pytest.raises(ConfigError, match="read once"):
                list(batches)
    assert checkpoints(tmp_path)[-1].step == 3


def test_the_code_after_the_inner_loop_reports_and_stops(tmp_path):
    state = {"epoch": None}
    with Checkpointer(tmp_path, best_metric="loss") as ckpt:
        for epoch, batches in ckpt.epochs(state, [1, 2]):
            list(batches)
            state["epoch"] = epoch
            ckpt.report(loss=[3, 1, 2][epoch])
            if epoch == 2:
                ckpt.stop()
    assert [(saved.step, saved.metrics["loss"]) for saved in checkpoints(tmp_path)] == [
        (2, 3),
        (4, 1),
        (6, 2),
    ]
    assert cloudckpt.load(tmp_path, "best")["epoch"] == 1
    assert list(Checkpointer(tmp_path).epochs(state, [1, 2])) == []


def test_stop_in_the_inner_loop_ends_the_epoch_and_saves_after_it(tmp_path):
    state = {"seen": []}
    with Checkpointer(tmp_path) as ckpt:
        for _, batches in ckpt.epochs(state, "abcd", 5):
            for batch in batches:
                state["seen"].append(batch)
                if batch == "b":
                    ckpt.stop()
            state["seen"].append("end")
    assert cloudckpt.load(tmp_path, "final")["seen"] == ["a", "b", "end"]


def test_restore_and_save_by_hand_keep_the_epoch(tmp_path):
    _, whole = train(tmp_path / "whole")
    _, state = train(tmp_path / "cut", cut=6)
    keys = list(state)
    with Checkpointer(tmp_path / "cut") as ckpt:
        ckpt.save(ckpt.restore(state).step, state)
    assert list(state) == keys
    assert_same(train(tmp_path / "cut", 1)[1], whole)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_break_ends_the_workers_and_keeps_the_position(tmp_path, kind):
    before = set(multiprocessing.active_children())
    with Checkpointer(tmp_path) as ckpt:
        for _, batches in ckpt.epochs({}, kind(range(3), num_workers=1, persistent_workers=True)):
            next(iter(batches))
            break
        assert set(multiprocessing.active_children()) <= before
        ckpt.save(1, {})
    rest = Checkpointer(tmp_path).epochs({}, kind(range(3), num_workers=1), 1)
    assert [int(batch) for _, batches in rest for batch in batches] == [1, 2]


def test_a_notice_after_a_break_of_the_inner_loop_saves_the_epoch_and_after_the_outer_is_not_ours(tmp_path):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("signal"))
    with pytest.raises(Preempted):
        for _, batches in Checkpointer(tmp_path).epochs({}, "abc", 3):
            for _ in batches:
                break
            signal.raise_signal(signal.SIGTERM)
            heard.append("end of the epoch")
    for epoch, batches in Checkpointer(tmp_path).epochs({}, "abc", 3):
        heard.append((epoch, next(iter(batches))))
        break
    signal.raise_signal(signal.SIGTERM)
    assert heard == ["end of the epoch", "signal", (1, "a"), "signal"]


def test_epochs_go_on_through_an_outage(gcs, proxy_for):
    proxy, state, kinds = proxy_for(gcs), {"seen": []}, []
    with job(proxy.location, every=1, tuning=HASTY, on_event=lambda event: kinds.append(event.kind)) as ckpt:
        for epoch, batches in ckpt.epochs(state, "ab", 2):
            for batch in batches:
                state["seen"].append(batch)
                if (epoch, batch) == (0, "a"):
                    proxy.on("write", "manifests/", faults.status(503), times=None)
                elif (epoch, batch) == (1, "b"):
                    proxy.heal()
    assert "save_failed" in kinds
    state = {"seen": []}
    assert job(gcs).restore(state).final and state["seen"] == list("abab")


def test_batches_that_are_read_after_their_epoch_are_refused(tmp_path):
    epochs = Checkpointer(tmp_path).epochs({}, "ab", 3)
    (_, stale), _ = next(epochs), next(epochs)
    with pytest.raises(ConfigError, match="before the next epoch"):
        list(stale)


def test_a_checkpoint_without_an_epoch_is_refused_unless_strict_is_off(tmp_path):
    Checkpointer(tmp_path).save(7, {})
    with pytest.raises(MismatchError, match=r"not saved by epochs.*strict=False"):
        next(Checkpointer(tmp_path).epochs({}, [1], 1))
    assert [list(batches) for _, batches in Checkpointer(tmp_path).epochs({}, [1], 1, strict=False)] == [[1]]
    assert checkpoints(tmp_path)[-1].step == 8


@pytest.mark.parametrize("target", [2, 3, 4, 6])
@pytest.mark.parametrize("where", ["inside", "inside, with a break", "after"])
def test_a_restore_takes_the_epochs_back(tmp_path, target, where):
    state, done = {"seen": [], "marks": 0}, []

    def roll_back():
        done.append(ckpt.restore(state, target))
        state["marks"] += 1

    with Checkpointer(tmp_path, every=1) as ckpt:
        for epoch, batches in ckpt.epochs(state, "abc", 3):
            for batch in batches:
                if (epoch, batch) == (2, "b") and not done and where != "after":
                    roll_back()
                    if "break" in where:
                        break
                    continue
                state["seen"].append(f"{epoch}{batch}")
            state["seen"].append("end")
            if epoch == 2 and not done:
                roll_back()
    assert state["seen"] == [item for e in range(3) for item in (f"{e}a", f"{e}b", f"{e}c", "end")]
    assert state["marks"] == ("break" not in where)
    assert checkpoints(tmp_path)[-1].step == 9


def test_a_failure_in_the_inner_loop_ends_the_outer_one_too(tmp_path):
    ckpt, state = Checkpointer(tmp_path), {}
    held = ckpt.epochs(state, "abc", 2)
    with pytest.raises(cloudckpt.UnsupportedValueError):
        for _, batches in held:
            for _ in batches:
                state["bad"] = object()
    assert list(held) == []
    assert list(ckpt.loop({}, 1)) == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loader": iter([1])}, "Pass the loader"),
        ({"loader": cloudckpt.Batches([1])}, "without Batches"),
        ({"loader": []}, "yields no batch"),
        ({"loader": [1], "accumulate": 0}, "accumulate"),
        ({"loader": [1], "epochs": -1}, "epochs"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message), Checkpointer(tmp_path) as ckpt:
        for _, batches in ckpt.epochs({}, **arguments):
            list(batches)
