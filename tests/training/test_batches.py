import random
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from cloudckpt import Batches, Checkpointer, ConfigError, Preempted
from tests.training.jobs import Augmented, Stream, draws, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital)")
DATA = Augmented()  # 14 samples: four batches of up to four


class OwnShuffle:
    """A sampler whose generator runs on from epoch to epoch."""

    def __init__(self, generator):
        self.rng = generator

    def __iter__(self):
        indices = list(range(14))
        self.rng.shuffle(indices)
        return iter(indices)


class Countdown:
    """A sampler that only its state can resume: no two of its indices are alike."""

    def __init__(self):
        self.drawn = self.stop = 0
        self.resumed = False

    def __iter__(self):
        self.stop, self.resumed = self.stop if self.resumed else self.drawn + 14, False
        while self.drawn < self.stop:
            self.drawn += 1
            yield 1000 - self.drawn

    def state_dict(self):
        return {"drawn": self.drawn, "stop": self.stop}

    def load_state_dict(self, state):
        self.drawn, self.stop, self.resumed = state["drawn"], state["stop"], True


class ByEpoch(Augmented):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + 100 * self.epoch


class Cursor(IterableDataset):
    """A stream with a state, which counts what it reads."""

    def __init__(self, long=14):
        self.sizes = 14, long  # the second worker may have more to read
        self.position = self.reads = 0

    def __iter__(self):
        worker = get_worker_info()
        mine = range(worker.id, self.sizes[worker.id], worker.num_workers) if worker else range(14)
        while self.position < len(mine):
            self.position, self.reads = self.position + 1, self.reads + 1
            yield torch.tensor([mine[self.position - 1]])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Delegating(DataLoader):
    """Like Accelerate's, it iterates another loader than itself."""

    def __iter__(self):
        yield from DataLoader(self.dataset, 4, shuffle=True, num_workers=self.num_workers)


def seven():
    return torch.Generator().manual_seed(7)


LOADERS = {
    "in order": lambda: DataLoader(DATA, 4),
    "shuffled": lambda: DataLoader(DATA, 4, shuffle=True),
    "unbatched": lambda: DataLoader(Augmented(4), None, shuffle=True),
    "drop_last": lambda: DataLoader(DATA, 3, shuffle=True, drop_last=True),
    "generator": lambda: DataLoader(DATA, 4, shuffle=True, generator=seven()),
    "generator, workers": lambda: DataLoader(DATA, 4, shuffle=True, generator=seven(), num_workers=2),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler(range(1, 15), 14)),
    "batch sampler": lambda: DataLoader(
        DATA, batch_sampler=BatchSampler(RandomSampler(DATA, True, generator=seven()), 4, False)
    ),
    "own Random": lambda: DataLoader(DATA, 4, sampler=OwnShuffle(random.Random(1))),
    "own NumPy generator": lambda: DataLoader(DATA, 4, sampler=OwnShuffle(np.random.default_rng(1))),
    "own RandomState": lambda: DataLoader(DATA, 4, sampler=OwnShuffle(np.random.RandomState(1))),
    "set_epoch": lambda: DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, 1)),
    "workers": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=2, persistent_workers=True),
    "persistent, set_epoch": lambda: DataLoader(ByEpoch(), 4, num_workers=1, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(), 4),
    "iterable, persistent": lambda: DataLoader(Stream(), 4, num_workers=2, persistent_workers=True),
    "subclass": lambda: Delegating(DATA, 4),
    "list": lambda: list(torch.arange(8).view(4, 2)),
    "torchdata": lambda: StatefulDataLoader(DATA, 4, shuffle=True),
    "torchdata, workers": lambda: StatefulDataLoader(
        DATA, 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "torchdata, rare snapshots": lambda: StatefulDataLoader(
        DATA, 4, shuffle=True, num_workers=1, snapshot_every_n_steps=3
    ),
    "torchdata, torch's sampler": lambda: StatefulDataLoader(DATA, 4, sampler=RandomSampler(DATA)),
    "torchdata, distributed": lambda: StatefulDataLoader(
        DATA, 2, sampler=StatefulDistributedSampler(DATA, 2, 1), num_workers=1
    ),
    "torchdata, stateful sampler": lambda: StatefulDataLoader(DATA, 4, sampler=Countdown()),
    "torchdata, stream": lambda: StatefulDataLoader(Stream(), 4),
    "torchdata, stream, workers": lambda: StatefulDataLoader(Stream(), 4, num_workers=2),
    "torchdata, cursor": lambda: StatefulDataLoader(Cursor(), 4),
    "torchdata, cursor, workers": lambda: StatefulDataLoader(Cursor(), 4, num_workers=2),
}


def train(folder, make, preempt_after=(), steps=13, also=lambda loader: None):
    """(epoch, batch, the step's own draws) for each step. Only the first launch has the right seed."""
    seen = []
    for launch in range(len(preempt_after) + 1):
        seed_everything(launch)
        loader = make()
        batches = Batches(loader)
        try:
            for step in Checkpointer(folder).loop({"batches": batches}, steps):
                batch = next(batches).tolist()
                seen.append((batches.epoch, batch, draws()))
                also(loader)
                if step + 1 in preempt_after:
                    signal.raise_signal(signal.SIGTERM)
        except Preempted:
            assert len(seen) == preempt_after[launch]
    assert len(seen) == steps
    return seen


def indices(seen, epoch):
    return [int(sample[0]) for number, batch, _ in seen if number == epoch for sample in batch]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_in_mid_epoch_or_on_the_boundary_matches_an_unbroken_run(tmp_path, kind):
    unbroken = train(tmp_path / "unbroken", LOADERS[kind])
    assert [epoch for epoch, _, _ in unbroken] == [step // 4 for step in range(13)]
    assert train(tmp_path / "broken", LOADERS[kind], [2, 4, 5, 8, 11]) == unbroken


def test_a_worker_that_was_through_its_stream_stays_so_over_several_resumes(tmp_path):
    def make():
        return StatefulDataLoader(Cursor(long=30), 4, num_workers=2)

    assert train(tmp_path / "a", make, [3, 4, 5, 6], 8) == train(tmp_path / "b", make, steps=8)


def test_spawned_workers_resume_as_default_ones_run(tmp_path):
    def spawning():
        return DataLoader(
            DATA, 4, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
        )

    assert train(tmp_path / "spawn", spawning, [6]) == train(tmp_path / "fork", LOADERS["workers"])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_five_preemptions_in_one_epoch_use_each_sample_once(tmp_path, kind):
    seen = train(tmp_path, lambda: kind(DATA, 2, shuffle=True, num_workers=2), [1, 2, 3, 5, 6], steps=14)
    assert sorted(indices(seen, 0)) == sorted(indices(seen, 1)) == list(range(14))


@pytest.mark.parametrize(
    "kind", ["shuffled", "generator", "set_epoch", "persistent", "iterable", "torchdata"]
)
def test_each_epoch_has_its_own_order_and_augmentation(tmp_path, kind):
    seen = train(tmp_path, LOADERS[kind])
    assert len({tuple(indices(seen, epoch)) for epoch in range(3)}) == 3
    noise = [value for _, batch, _ in seen for sample in batch for value in sample[1:]]
    assert len(set(noise)) == len(noise)


def test_a_resume_is_exact_far_into_a_long_epoch(tmp_path):
    def make():
        return DataLoader(DATA, sampler=RandomSampler(DATA, True, 150, seven()))

    assert train(tmp_path / "a", make, [64, 100, 150], 200) == train(tmp_path / "b", make, steps=200)


def test_a_validation_loader_may_share_the_generator(tmp_path):
    def validate(loader):
        list(DataLoader(range(2), generator=loader.generator))

    make = LOADERS["generator"]
    assert train(tmp_path / "a", make, [2, 8], also=validate) == train(tmp_path / "b", make, also=validate)


def test_two_loaders_that_share_a_generator_shuffle_differently():
    shared = seven()
    first, second = (Batches(DataLoader(range(50), 50, shuffle=True, generator=shared)) for _ in range(2))
    assert next(first).tolist() != next(second).tolist()


def test_loading_leaves_the_global_generators_alone():
    batches = Batches(LOADERS["shuffled"]())
    seed_everything(1)
    expected = draws()
    seed_everything(1)
    for _ in range(9):
        next(batches)
    assert draws() == expected


def resumed(folder, before, after, used):
    batches, again = Batches(before), Batches(after)
    for _ in range(used):
        next(batches)
    with Checkpointer(folder) as ckpt:
        ckpt.save(1, {"batches": batches})
        ckpt.restore({"batches": again})
    return again


def test_samples_that_were_used_are_not_loaded_again(tmp_path):
    loaded, cursor = [], Cursor()
    next(resumed(tmp_path / "a", DataLoader(range(9)), DataLoader(range(9), collate_fn=loaded.extend), 5))
    assert loaded == [5]
    batches = resumed(tmp_path / "b", StatefulDataLoader(Cursor()), StatefulDataLoader(cursor), 5)
    assert (next(batches).item(), cursor.reads) == (5, 1)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("changed", [{"batch_size": 2}, {"batch_size": 4, "num_workers": 1}])
def test_another_batch_size_or_worker_count_goes_on_at_the_same_sample(tmp_path, kind, changed):
    assert next(resumed(tmp_path, kind(range(20), 4), kind(range(20), **changed), 2))[0] == 8


def test_a_bad_batch_that_the_caller_skipped_is_not_counted_twice(tmp_path):
    def make():
        return Batches(DataLoader(range(5), collate_fn=lambda batch: 12 // (batch[0] - 1)))

    batches, again = make(), make()
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    next(batches)
    again.load_state_dict(batches.state_dict())
    assert next(again) == next(batches) == 6


def set_worker_epoch(worker_id):
    torch.utils.data.get_worker_info().dataset.set_epoch(3)


def test_the_users_worker_init_fn_still_runs():
    loader = DataLoader(ByEpoch(), None, num_workers=1, worker_init_fn=set_worker_epoch)
    assert next(Batches(loader))[0] == 300


def test_an_iterator_or_an_empty_loader_is_refused():
    with pytest.raises(ConfigError, match="not iter"):
        Batches(iter([1]))
    with pytest.raises(ConfigError, match="no batch"):
        next(Batches(DataLoader(DATA, 20, drop_last=True)))
