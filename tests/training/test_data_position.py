"""The generators that loading draws from, changed layouts, and attribute writes."""

import functools
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from cloudckpt import Batches, Checkpointer, MismatchError
from tests.training.jobs import Augmented, draws, seed_everything
from tests.training.test_batches import Countdown, Cursor

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital|fork)")
module_generator = random.Random()


def with_workers(count):
    return {"num_workers": count, "multiprocessing_context": "fork"} if count else {}


class Jitter:
    def __init__(self, seed=0):
        self.generators = [np.random.default_rng(seed), torch.Generator().manual_seed(seed)]

    def __call__(self):
        return self.generators[0].random() + torch.rand((), generator=self.generators[1]).item()


class Transformed(Dataset):
    def __init__(self, size=14):
        self.size, self.transforms = size, {"image": Jitter(), "mask": Jitter()}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = [transform() for transform in self.transforms.values()]
        return torch.tensor([index, *noise, module_generator.random()])


def collate_with_noise(generator, samples):
    return torch.stack(samples) + generator.rand() / 10


def replace_transforms(worker_id):
    worker = get_worker_info()
    worker.dataset.transforms = {name: Jitter(worker.seed) for name in ("image", "mask")}


class Prefetcher:
    """Wraps a loader, reads one batch ahead, and adds noise."""

    def __init__(self, loader):
        self.loader, self.jitter = loader, Jitter()

    def __iter__(self):
        for batch, _ in itertools.pairwise(itertools.chain(self.loader, [None])):
            yield batch + self.jitter() / 10


class ShuffledStream(IterableDataset):
    """Shuffles as it opens with `shuffler`, and adds noise from `noise`. Its state is only an offset."""

    def __init__(self, shuffler, noise):
        self.generator, self.other_generator = random.Random(3), random.Random(4)
        self.shuffler, self.noise, self.offset, self.read_count = shuffler, noise, 0, 0

    def __iter__(self):
        generators = {"own": self.generator, "other": self.other_generator, "global": random}
        worker = get_worker_info()
        indices = list(range(worker.id, 60, worker.num_workers) if worker else range(60))
        if self.shuffler:
            generators[self.shuffler].shuffle(indices)
        while self.offset < len(indices):
            self.offset, self.read_count = self.offset + 1, self.read_count + 1
            noise = generators[self.noise].random() if self.noise else 0
            yield torch.tensor([indices[self.offset - 1], noise])
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def read_with_relaunches(directory, create_loader, counts):
    """Return the batches of launches that read `counts` batches each. Only the first has seed 0."""
    seen = []
    for launch, count in enumerate(counts):
        seed_everything(launch)
        module_generator.seed(launch)
        state = {"batches": Batches(create_loader())}
        with Checkpointer(directory) as ckpt:
            ckpt.restore(state)
            seen += [(next(state["batches"]).tolist(), draws()) for _ in range(count)]
            ckpt.save(len(seen), state)
    return seen


def assert_resumes_exactly(directory, create_loader, counts):
    expected = read_with_relaunches(directory / "reference", create_loader, [sum(counts)])
    assert read_with_relaunches(directory / "run", create_loader, counts) == expected
    return [sample for batch, _ in expected for sample in batch]


def create_shared_generator_loader():
    dataset = Transformed()
    return DataLoader(dataset, 4, shuffle=True, generator=dataset.transforms["image"].generators[1])


MAP_STYLE_LOADERS = {
    "transform": lambda: DataLoader(Transformed(), 4, shuffle=True),
    "nested datasets": lambda: DataLoader(ConcatDataset([Subset(Transformed(), range(7))] * 2), 4),
    "collate_fn": lambda: DataLoader(
        Augmented(), 4, collate_fn=functools.partial(collate_with_noise, np.random.RandomState(5))
    ),
    "shared with the sampler": create_shared_generator_loader,
    "persistent workers": lambda: DataLoader(Transformed(), 4, persistent_workers=True, **with_workers(2)),
    "worker_init_fn": lambda: DataLoader(
        Transformed(), 4, worker_init_fn=replace_transforms, persistent_workers=True, **with_workers(2)
    ),
    "torchdata": lambda: StatefulDataLoader(Transformed(), 4, shuffle=True, **with_workers(1)),
    "stateful sampler": lambda: StatefulDataLoader(Transformed(), 4, sampler=Countdown(), **with_workers(1)),
    "prefetcher": lambda: Prefetcher(
        DataLoader(Augmented(), 4, True, persistent_workers=True, **with_workers(1))
    ),
}


@pytest.mark.parametrize("kind", MAP_STYLE_LOADERS)
def test_owned_generators_resume_exactly(tmp_path, kind):
    assert_resumes_exactly(tmp_path, MAP_STYLE_LOADERS[kind], [1, 3, 2, 3])


@pytest.mark.parametrize("kind", ["transform", "persistent workers", "worker_init_fn"])
def test_equal_generators_stay_equal_and_never_repeat_a_draw(tmp_path, kind):
    samples = [s for batch, _ in read_with_relaunches(tmp_path, MAP_STYLE_LOADERS[kind], [8]) for s in batch]
    assert all(image == mask for _, image, mask, _ in samples)
    assert len({image for _, image, _, _ in samples}) == len(samples)


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize(
    ("shuffler", "noise"), [(None, "global"), ("own", "other"), ("own", "own"), ("global", None)]
)
def test_stateful_stream_resumes_exactly(tmp_path, shuffler, noise, worker_count):
    def create_loader():
        return StatefulDataLoader(ShuffledStream(shuffler, noise), 5, **with_workers(worker_count))

    samples = assert_resumes_exactly(tmp_path, create_loader, [1, 4, 7, 3])
    assert sorted(index for index, _ in samples[:60]) == list(range(60))


def test_stream_with_rare_snapshots_resumes_exactly(tmp_path):
    def create_loader():
        return StatefulDataLoader(
            ShuffledStream("own", "global"), 2, snapshot_every_n_steps=4, **with_workers(2)
        )

    assert_resumes_exactly(tmp_path, create_loader, [3, 6, 1, 5])


def resume_with(directory, first_loader, second_loader, batch_count, strict=True):
    """Return the samples that the first loader yielded, and a `Batches` over the second that follows it."""
    first, second = Batches(first_loader), Batches(second_loader)
    samples = [sample for _ in range(batch_count) for sample in next(first).tolist()]
    with Checkpointer(directory) as ckpt:
        ckpt.save(1, {"batches": first})
        ckpt.restore({"batches": second}, strict=strict)
    return samples, second


def read_rest_of_epoch(batches):
    epoch, samples = batches.epoch, []
    while (batch := next(batches)) is not None and batches.epoch == epoch:
        samples += batch.tolist()
    return samples


def test_augmented_stream_is_not_read_again_from_its_start(tmp_path):
    loaders = [StatefulDataLoader(ShuffledStream("own", "other")) for _ in range(2)]
    next(resume_with(tmp_path, *loaders, 40)[1])
    assert loaders[1].dataset.read_count < 5


@pytest.mark.parametrize("loader_type", [DataLoader, StatefulDataLoader])
def test_changed_batch_sizes_yield_each_sample_once(tmp_path, loader_type):
    samples = []
    for launch, (batch_size, count) in enumerate([(3, 3), (7, 1), (7, 1), (2, 2), (5, None)]):
        torch.manual_seed(launch)
        batches = Batches(loader_type(range(41), batch_size, shuffle=True))
        with Checkpointer(tmp_path) as ckpt:
            ckpt.restore({"batches": batches})
            samples += (
                [int(n) for _ in range(count) for n in next(batches)]
                if count
                else read_rest_of_epoch(batches)
            )
            ckpt.save(launch, {"batches": batches})
    assert sorted(samples) == list(range(41))


@pytest.mark.parametrize(("old_count", "new_count"), [(2, 3), (3, 1), (1, 4)])
def test_changed_rank_count_yields_each_sample_once(old_count, new_count):
    """A single process shuffles without a DistributedSampler, as many scripts do."""

    def create_batches(rank, count):
        sampler = DistributedSampler(range(64), count, rank) if count > 1 else None
        return Batches(DataLoader(range(64), 2, shuffle=sampler is None, sampler=sampler))

    def use_rank_count(count):
        return mock.patch("cloudckpt._training.data.cursor.get_world_size", return_value=count)

    samples, positions = [], []
    with use_rank_count(old_count):
        for rank in range(old_count):
            batches = create_batches(rank, old_count)
            samples += [int(n) for _ in range(4) for n in next(batches)]
            positions.append(batches.state_dict())
    with use_rank_count(new_count):
        for rank in range(new_count):
            batches = create_batches(rank, new_count)
            batches.load_state_dict(positions[rank % old_count])
            samples += read_rest_of_epoch(batches)
    assert sorted(samples) == list(range(64))


class StridedStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 14, worker.num_workers) if worker else range(14))


@pytest.mark.parametrize(("old_count", "new_count"), [(2, 1), (0, 2)])
@pytest.mark.parametrize(
    ("loader_type", "stream_type"), [(DataLoader, StridedStream), (StatefulDataLoader, Cursor)]
)
def test_stream_keeps_its_worker_count_until_the_epoch_ends(
    tmp_path, loader_type, stream_type, old_count, new_count
):
    def create_loader(count):
        return loader_type(stream_type(), 2, **with_workers(count))

    samples, batches = resume_with(tmp_path, create_loader(old_count), create_loader(new_count), 3)
    assert sorted(np.ravel(samples + read_rest_of_epoch(batches))) == list(range(14))
    assert next(batches).tolist() == list(create_loader(new_count))[1].tolist()


def test_stateful_stream_continues_with_another_batch_size(tmp_path):
    loaders = [StatefulDataLoader(Cursor(), size, **with_workers(2)) for size in (2, 3)]
    samples, batches = resume_with(tmp_path, *loaders, 3)
    assert sorted(np.ravel(samples + read_rest_of_epoch(batches))) == list(range(14))


def test_custom_sampler_continues_with_another_batch_size(tmp_path):
    loaders = [DataLoader(range(9), n, sampler=WeightedRandomSampler(range(1, 10), 9, False)) for n in (2, 3)]
    samples, batches = resume_with(tmp_path, *loaders, 2)
    assert sorted(samples + read_rest_of_epoch(batches)) == list(range(9))


def test_batch_size_that_splits_a_streams_batch_is_refused_unless_strict_is_off(tmp_path, caplog):
    def resume(name, batch_size, strict=True):
        loaders = DataLoader(StridedStream(), 2), DataLoader(StridedStream(), batch_size)
        return next(resume_with(tmp_path / name, *loaders, 3, strict)[1]).tolist()

    assert resume("divisible", 3) == [6, 7, 8]
    with pytest.raises(MismatchError, match=r"batch_size from 2 to 4.*strict=False"):
        resume("refused", 4)
    assert resume("approximate", 4, strict=False) == [4, 5, 6, 7]
    assert "about the same sample" in caplog.text


class SizedStream(StridedStream):
    def __len__(self):
        return 14


@pytest.mark.parametrize("stream_type", [StridedStream, SizedStream])
def test_rank_change_is_refused_only_if_the_stream_is_known_to_end(stream_type):
    first, second = (Batches(DataLoader(stream_type(), 2)) for _ in range(2))
    next(first)
    position = first.state_dict() | {"ranks": 2}
    if stream_type is SizedStream:
        with pytest.raises(MismatchError, match="ranks from 2 to 1"):
            second.load_state_dict(position)
    else:
        second.load_state_dict(position)
        assert next(second).tolist() == [4, 5]


class FixedNoise(Dataset):
    def __init__(self):
        self.generator, self.reseeded = torch.Generator().manual_seed(2**63 + 7), random.Random(1)
        self.split = self.reseeded.sample(range(20), 6)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reseeded.seed(self.generator.initial_seed() + index)
        return self.split[index] + self.reseeded.random()


@pytest.mark.parametrize("worker_count", [0, 1])
def test_draws_from_a_fixed_seed_are_unchanged(worker_count):
    batches = Batches(DataLoader(FixedNoise(), **with_workers(worker_count)))
    assert [next(batches).item() for _ in range(12)] == [FixedNoise()[index] for index in range(6)] * 2


class LazySplit(Dataset):
    """Draws its split at its first sample, and then the noise of each sample, from one generator."""

    def __init__(self, seed):
        self.generator, self.split = torch.Generator().manual_seed(seed), None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if self.split is None:
            self.split = torch.randperm(1000, generator=self.generator)
        return self.split[index] + torch.rand((), generator=self.generator) / 2


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_split_that_is_drawn_lazily_is_unchanged(tmp_path, worker_count, batch_size):
    def create_loader():
        return DataLoader(LazySplit(1) + LazySplit(2), batch_size, **with_workers(worker_count))

    expected = read_with_relaunches(tmp_path / "reference", create_loader, [12])
    assert read_with_relaunches(tmp_path / "run", create_loader, [2, 5, 5]) == expected
    samples = np.ravel([batch for batch, _ in expected])
    assert [int(sample) for sample in samples] == [int(batch) for batch in create_loader()] * 2
    assert len(set(samples)) == 12


def test_split_that_is_drawn_lazily_inside_a_prefetcher_is_unchanged(tmp_path):
    samples = assert_resumes_exactly(tmp_path, lambda: Prefetcher(DataLoader(LazySplit(1))), [2, 3, 4])
    assert [int(sample) for sample in samples] == [int(batch) for batch in DataLoader(LazySplit(1))] * 3


def test_generator_states_of_format_version_2_restore():
    def create_batches(seed):
        return Batches(DataLoader(range(10), 3, shuffle=True, generator=torch.Generator().manual_seed(seed)))

    expected, actual = create_batches(1), create_batches(2)
    next(expected)
    position = {key: expected.state_dict()[key] for key in ("seed", "epoch", "index", "ended")}
    layout = {"ranks": 1, "batch_size": 3, "workers": 0, "loader": None}
    actual.load_state_dict(position | layout | {"generators": [torch.Generator().manual_seed(1).get_state()]})
    assert [next(actual).tolist() for _ in range(6)] == [next(expected).tolist() for _ in range(6)]


def test_attribute_written_to_the_batches_reaches_the_loader(tmp_path):
    loader, seen = DataLoader(range(2)), []
    for epoch, batches in Checkpointer(tmp_path).epochs({}, loader, 2):
        if epoch == 1:
            batches.collate_fn, batches.is_mixing = str, False
        seen += map(str, batches)
    assert seen == ["tensor([0])", "tensor([1])", "[0]", "[1]"]
    assert loader.is_mixing is False

    endless = Batches(loader)
    endless.is_mixing = True
    assert loader.is_mixing is endless.is_mixing is True
