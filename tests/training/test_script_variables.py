"""A scheduler, a loader or a batch that the loop uses and the state lacks."""

import itertools
import multiprocessing
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import cloudckpt
from cloudckpt import Batches, Checkpointer, ConfigError, MismatchError, Preempted
from tests.distributed.jobs import launch

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital|fork|lr_scheduler)")


class Trace(list):
    """The values that a script records. It requests a preemption when it reaches one of `lengths`."""

    def __init__(self, lengths=()):
        self.lengths = lengths

    def record(self, value):
        self.append(value.tolist() if torch.is_tensor(value) else value)
        if len(self) in self.lengths:
            signal.raise_signal(signal.SIGTERM)


def run_launches(script, directory, lengths):
    trace = Trace(lengths)
    for seed in range(len(lengths) + 1):
        torch.manual_seed(seed)
        with suppress(Preempted), Checkpointer(directory) as ckpt:
            script(ckpt, trace)
    return trace


def assert_resumes_exactly(script, directory, lengths=(1, 3, 4, 6)):
    expected = run_launches(script, directory / "reference", ())
    assert run_launches(script, directory / "run", lengths) == expected


def create_optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)


def create_sequential_scheduler(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 7)]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


def assert_is_refused(script, directory, name, step=3):
    with pytest.raises(MismatchError, match=rf"`{name}`.*state.*strict=False"):
        run_launches(script, directory, [step])
    assert cloudckpt.checkpoints(directory)[-1].step == step


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda count: 0.5 ** (count // 5)),
        create_sequential_scheduler,
    ],
)
def test_restarted_scheduler_is_refused(tmp_path, create_scheduler, step):
    def script(ckpt, trace):
        trainer = SimpleNamespace(optimizer=create_optimizer())
        trainer.scheduler = create_scheduler(trainer.optimizer)
        for _ in tqdm(ckpt.loop({"optimizer": trainer.optimizer}, 9), disable=True):
            trace.record(trainer.optimizer.param_groups[0]["lr"])
            trainer.scheduler.step()

    assert_is_refused(script, tmp_path, "trainer.scheduler", step)


def test_scheduler_of_epochs_is_refused_even_after_a_launch_that_does_not_advance_it(tmp_path):
    def script(ckpt, trace):
        optimizer = create_optimizer()
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for _, batches in ckpt.epochs({"optimizer": optimizer}, "abcde", 4):
            for _ in batches:
                trace.record(optimizer.param_groups[0]["lr"])
            scheduler.step()

    with pytest.raises(MismatchError, match=r"`scheduler`.*was 1"):
        run_launches(script, tmp_path, [6, 7])


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("style", ["catch up", "absolute", "last_epoch", "exponential", "constant"])
def test_scheduler_that_resumes_by_itself_is_unchanged(tmp_path, style):
    def script(ckpt, trace):
        optimizer = create_optimizer()
        if style == "exponential":
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        else:
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: 1 if style == "constant" else 1 / (n + 1))
        for count, step in enumerate(ckpt.loop({"optimizer": optimizer}, 9)):
            for _ in range(step if style == "catch up" and not count else 0):
                scheduler.step()
            if style == "last_epoch":
                scheduler.last_epoch = step
            trace.record(optimizer.param_groups[0]["lr"])
            scheduler.step(step + 1 if style == "absolute" else None)

    assert_resumes_exactly(script, tmp_path)


@pytest.mark.parametrize("is_in_state", [True, False])
def test_batch_that_is_fetched_ahead_continues(tmp_path, is_in_state):
    def script(ckpt, trace):
        batches = Batches(DataLoader([{"x": n, "y": (n, -n)} for n in range(7)], 2, shuffle=True))
        batch = next(batches)
        inputs = batch["x"] * 2.0
        for _ in ckpt.loop({"batches": batches} if is_in_state else {}, 9):
            trace.record((inputs.tolist(), batch["y"][1].tolist()))
            batch = next(batches)
            inputs = batch["x"] * 2.0

    assert_resumes_exactly(script, tmp_path)


def test_batch_with_strings_that_is_fetched_ahead_is_refused(tmp_path):
    def script(ckpt, trace):
        batches = Batches(DataLoader([{"x": n, "name": str(n)} for n in range(7)], 2))
        batch = next(batches)
        for _ in ckpt.loop({"batches": batches}, 9):
            trace.record(batch["name"])
            batch = next(batches)

    assert_is_refused(script, tmp_path, "batch")


@pytest.mark.parametrize("wrap", [iter, Batches])
@pytest.mark.parametrize("style", ["never", "inner loop", "attribute"])
def test_iterator_continues_whether_or_not_the_first_step_skips_batches(tmp_path, wrap, style):
    def read(ckpt, trace):
        iterator = wrap(DataLoader(range(20), 2))
        for _ in ckpt.loop({}, 9):
            trace.record(next(iterator))

    def skip_in_inner_loop(ckpt, trace):
        iterator = wrap(DataLoader(range(20), 2))
        for count, step in enumerate(ckpt.loop({}, 9)):
            for _ in range(1 if count else step + 1):
                batch = next(iterator)
            trace.record(batch)

    def skip_through_attribute(ckpt, trace):
        iterator = wrap(DataLoader(range(20), 2))
        data = SimpleNamespace(iterator=iterator)
        for count, step in enumerate(ckpt.loop({}, 9)):
            list(itertools.islice(data.iterator, 0 if count else step))
            trace.record(next(iterator))

    scripts = {"never": read, "inner loop": skip_in_inner_loop, "attribute": skip_through_attribute}
    assert_resumes_exactly(scripts[style], tmp_path)


def test_batch_that_is_only_inspected_before_the_loop_is_harmless(tmp_path):
    def script(ckpt, trace):
        batches = Batches(DataLoader(range(8), 2, shuffle=True))
        batch = preview = next(batches)
        for _ in ckpt.loop({"batches": batches}, 9):
            batch = next(batches)
            trace.record(batch[: len(preview)])

    assert_resumes_exactly(script, tmp_path)


def repeat_loader(loader):
    while True:
        yield from loader


@pytest.mark.parametrize("wrap", [iter, repeat_loader, itertools.cycle])
def test_restarted_iterator_is_refused_unless_strict_is_off(tmp_path, caplog, wrap):
    def script(ckpt, trace, strict=True):
        iterator = wrap(DataLoader(range(9 if wrap is iter else 4), shuffle=True))
        for _ in ckpt.loop({}, 9, strict=strict):
            trace.record(next(iterator))

    assert_is_refused(script, tmp_path, "iterator", 5)
    script(Checkpointer(tmp_path), Trace(), strict=False)
    assert cloudckpt.checkpoints(tmp_path)[-1].step == 9
    assert "`iterator`" in caplog.text


@pytest.mark.parametrize("wrap", [iter, Batches, enumerate])
def test_restarted_loader_that_is_zipped_with_the_loop_is_refused(tmp_path, wrap):
    def script(ckpt, trace):
        for _, batch in zip(ckpt.loop({}, 9), wrap(DataLoader(range(20), shuffle=True)), strict=False):
            trace.record(batch[-1])

    assert_is_refused(script, tmp_path, "range")


def test_batches_that_are_zipped_before_the_loop_are_refused(tmp_path):
    batches = Batches(DataLoader(range(9)))
    with pytest.raises(ConfigError, match="Put the loop first"):
        list(zip(batches, Checkpointer(tmp_path).loop({"batches": batches}, 3), strict=False))


class RandomCrops(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randint(1000, ())


def get_saved_step(ckpt):
    return getattr(ckpt.restore({}), "step", 0)


def skip_before_the_loop(ckpt, trace):
    iterator = iter(DataLoader(range(9)))
    for _ in range(get_saved_step(ckpt)):
        next(iterator)
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def offset_the_sampler(ckpt, trace):
    iterator = iter(DataLoader(range(9), sampler=range(get_saved_step(ckpt), 9)))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def seek_in_the_first_step(ckpt, trace):
    iterator = None
    for step in ckpt.loop({}, 9):
        iterator = iterator or itertools.islice(DataLoader(range(9), generator=torch.Generator()), step, None)
        trace.record(next(iterator))


def skip_in_the_first_step(ckpt, trace):
    iterator = repeat_loader(DataLoader(range(4), generator=torch.Generator()))
    for count, step in enumerate(ckpt.loop({}, 9)):
        for _ in range(0 if count else step):
            next(iterator)
        trace.record(next(iterator))


def restart_every_third_step(ckpt, trace):
    loader = DataLoader(range(9))
    iterator = iter(loader)
    for step in ckpt.loop({}, 9):
        if step % 3 == 0:
            iterator = iter(loader)
        trace.record(next(iterator))


def test_iterator_that_the_script_replaces_at_the_restored_step_is_accepted(tmp_path):
    assert_resumes_exactly(restart_every_third_step, tmp_path, [3, 6])


class RandomWindows:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.randint(1000, ())


@pytest.mark.parametrize("dataset", [RandomCrops(), RandomWindows()])
def test_independent_draws_continue(tmp_path, caplog, dataset):
    def script(ckpt, trace):
        iterator = iter(DataLoader(dataset, 2))
        for _ in ckpt.loop({}, 9):
            trace.record(next(iterator))

    assert_resumes_exactly(script, tmp_path)
    assert "`iterator`" not in caplog.text


class Stream(IterableDataset):
    def __init__(self, generate, start=0):
        self.generate, self.options = generate, SimpleNamespace(start=start)

    def __iter__(self):
        yield from itertools.islice(self.generate(), self.options.start, None)


def generate_shuffled():
    yield from torch.randperm(20).tolist()


ORDERED_LOADERS = {
    "map-style": lambda: DataLoader(range(20), shuffle=True),
    "stream": lambda: DataLoader(Stream(itertools.count)),
    "shuffled stream": lambda: DataLoader(Stream(generate_shuffled)),
    "workers": lambda: DataLoader(Stream(itertools.count), num_workers=1, multiprocessing_context="fork"),
    "weighted sampler": lambda: DataLoader(range(20), sampler=WeightedRandomSampler([1] * 20, 20)),
    "batch sampler": lambda: DataLoader(range(20), batch_sampler=[[n] for n in range(20)]),
    "batches over a loader": lambda: Batches(DataLoader(range(20))),
    "batches": lambda: Batches(list(range(20))),
}


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("kind", ORDERED_LOADERS)
def test_restarted_loader_of_any_kind_is_refused(tmp_path, kind, is_lazy):
    def script(ckpt, trace):
        loader = ORDERED_LOADERS[kind]()
        iterator = iter(()) if is_lazy else iter(loader)
        for _ in ckpt.loop({}, 9):
            try:
                trace.record(next(iterator))
            except StopIteration:
                iterator = iter(loader)
                trace.record(next(iterator))

    assert_is_refused(script, tmp_path, "(iterator|loader)")


def create_lazy_reader(loader):
    def script(ckpt, trace):
        iterator = None
        for _ in ckpt.loop({}, 12):
            if iterator is None or (batch := next(iterator, None)) is None:
                batch = next(iterator := iter(loader))
            trace.record(batch)

    return script


@pytest.mark.parametrize("step", [1, 6])
def test_iterator_that_is_created_inside_the_loop_is_refused(tmp_path, step):
    assert_is_refused(create_lazy_reader(DataLoader(range(4))), tmp_path, "iterator", step)


@pytest.mark.parametrize("dataset", [range(4), Stream(lambda: range(4))])
def test_iterator_that_is_created_inside_the_loop_resumes_at_the_end_of_an_epoch(tmp_path, dataset):
    assert_resumes_exactly(create_lazy_reader(DataLoader(dataset)), tmp_path, [8])


class WarmupSchedule:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def state_dict(self):
        return {"count": self.count}

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count / 10


class AbsoluteSchedule(WarmupSchedule):
    def step(self, count):
        self.count = count % 4
        self.optimizer.param_groups[0]["lr"] = self.count / 10


class CountingAbsoluteSchedule(WarmupSchedule):
    def step(self, step):
        self.count += 1
        self.optimizer.param_groups[0]["lr"], self.is_first_call = step / 10, self.count == 1


class DecaySchedule(WarmupSchedule):
    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] /= 2


class RateLogger(WarmupSchedule):
    def step(self):
        self.count += 1
        rate, row = self.optimizer.param_groups[0]["lr"], {}
        row["lr"], row["count"] = rate, self.count


def create_scheduled_script(create_scheduler, get_arguments=lambda step: ()):
    def script(ckpt, trace):
        optimizer = create_optimizer()
        scheduler = create_scheduler(optimizer)
        for step in ckpt.loop({"optimizer": optimizer}, 9):
            trace.record(optimizer.param_groups[0]["lr"])
            scheduler.step(*get_arguments(step))

    return script


@pytest.mark.parametrize("step", [1, 3])
def test_restarted_custom_scheduler_is_refused(tmp_path, step):
    assert_is_refused(create_scheduled_script(WarmupSchedule), tmp_path, "scheduler", step)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_restarted_plateau_scheduler_that_is_given_its_epoch_is_refused(tmp_path):
    script = create_scheduled_script(lr_scheduler.ReduceLROnPlateau, lambda step: (step + 1.0, step + 1))
    assert_is_refused(script, tmp_path, "scheduler")


@pytest.mark.parametrize(
    "scheduler_type", [AbsoluteSchedule, CountingAbsoluteSchedule, DecaySchedule, RateLogger]
)
def test_custom_object_whose_restart_is_harmless_is_accepted(tmp_path, scheduler_type):
    argument_count = int(scheduler_type in (AbsoluteSchedule, CountingAbsoluteSchedule))
    assert_resumes_exactly(create_scheduled_script(scheduler_type, lambda n: [n] * argument_count), tmp_path)


class Prefetcher:
    def __init__(self, batches):
        self.iterator = iter(batches)
        self.batch = next(self.iterator)

    def next(self):
        batch, self.batch = self.batch, next(self.iterator)
        return batch


def create_prefetching_script(samples):
    def script(ckpt, trace):
        batches = Batches(DataLoader(samples, 2, shuffle=True))
        prefetcher = Prefetcher(batches)
        for _ in ckpt.loop({"batches": batches}, 9):
            trace.record(prefetcher.next()[0])

    return script


def test_batch_in_a_prefetcher_continues(tmp_path):
    assert_resumes_exactly(create_prefetching_script([(n, -n) for n in range(7)]), tmp_path)


def test_batch_with_strings_in_a_prefetcher_is_refused(tmp_path):
    assert_is_refused(
        create_prefetching_script([(n, str(n)) for n in range(7)]), tmp_path, "prefetcher.batch"
    )


def test_prefetcher_over_a_restarted_loader_is_refused(tmp_path):
    def script(ckpt, trace):
        prefetcher = Prefetcher(DataLoader(range(20)))
        for _ in ckpt.loop({}, 9):
            trace.record(prefetcher.next())

    assert_is_refused(script, tmp_path, "prefetcher.iterator")


def offset_the_stream(ckpt, trace):
    iterator = iter(DataLoader(Stream(lambda: list(range(9)), get_saved_step(ckpt))))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def read_a_constant_stream(ckpt, trace):
    iterator = iter(DataLoader(Stream(lambda: itertools.repeat(1))))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def validate_with_whole_epochs_of_batches(ckpt, trace):
    validation = Batches(DataLoader(range(6), 2, shuffle=True))
    for _ in ckpt.loop({}, 9):
        trace.record(sum(next(validation).sum() for _ in range(len(validation))))


def validate_with_an_endless_iterator(ckpt, trace):
    validation = repeat_loader(DataLoader(range(5)))
    for step in ckpt.loop({}, 9):
        if step % 3 == 0:
            next(validation)
        trace.record(step)


def validate_without_gradients(ckpt, trace):
    validation = repeat_loader(DataLoader(range(5)))
    for step in ckpt.loop({}, 9):
        with torch.no_grad():
            next(validation)
        trace.record(step)


def rotate_the_dataset(ckpt, trace):
    iterator = iter(DataLoader(TensorDataset(torch.arange(9).roll(-get_saved_step(ckpt)))))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator)[0])


def rotate_the_sampler(ckpt, trace):
    iterator = iter(DataLoader(range(9), sampler=torch.arange(9).roll(-get_saved_step(ckpt)).tolist()))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def draw_one_batch_of_indices_at_a_time(ckpt, trace):
    def generate():
        while True:
            for index in torch.randint(1000, (4,)).tolist():  # noqa: UP028
                yield index

    iterator = iter(DataLoader(Stream(generate), 4))
    for _ in ckpt.loop({}, 9):
        trace.record(next(iterator))


def test_stream_with_workers_that_seeks_through_shared_memory_continues(tmp_path):
    offset = multiprocessing.RawValue("i")

    def script(ckpt, trace):
        offset.value = get_saved_step(ckpt)
        stream = Stream(lambda: itertools.count(offset.value))
        iterator = iter(DataLoader(stream, num_workers=1, multiprocessing_context="fork"))
        for _ in ckpt.loop({}, 9):
            trace.record(next(iterator))

    assert_resumes_exactly(script, tmp_path, [3])


def test_iterator_that_the_loop_creates_at_an_interval_resumes_at_its_multiples(tmp_path):
    def script(ckpt, trace):
        for step in ckpt.loop({}, 9):
            if step % 3 == 0:
                iterator = iter(DataLoader(range(20)))
            trace.record(next(iterator))

    assert_resumes_exactly(script, tmp_path, [3, 6])


class CountingDataset:
    def __init__(self):
        self.generator, self.count = torch.Generator(), 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.count += 1
        return torch.rand((), generator=self.generator.manual_seed(index)) + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def count_samples_in_the_dataset(ckpt, trace):
    batches = Batches(DataLoader(dataset := CountingDataset()))
    for _ in ckpt.loop({"batches": batches, "dataset": dataset}, 9):
        trace.record(next(batches))


def count_samples_in_the_collate_function(ckpt, trace):
    counter = CountingDataset()
    batches = Batches(DataLoader(range(5), collate_fn=lambda indices: counter[indices[0]]))
    for _ in ckpt.loop({"batches": batches, "counter": counter}, 9):
        trace.record(next(batches))


def save_the_loader(ckpt, trace):
    loader = StatefulDataLoader(range(9))
    iterator = repeat_loader(loader)
    for _ in ckpt.loop({"loader": loader}, 9):
        trace.record(next(iterator))


def validate_in_each_step(ckpt, trace):
    loader = DataLoader(range(6), 2, shuffle=True)
    for _ in ckpt.loop({}, 9):
        preview = iter(loader)
        trace.record([batch.tolist() for batch in (next(preview), *loader)])


@pytest.mark.parametrize(
    "script",
    [
        skip_before_the_loop,
        offset_the_sampler,
        offset_the_stream,
        validate_with_whole_epochs_of_batches,
        read_a_constant_stream,
        validate_with_an_endless_iterator,
        seek_in_the_first_step,
        skip_in_the_first_step,
        validate_without_gradients,
        rotate_the_dataset,
        rotate_the_sampler,
        draw_one_batch_of_indices_at_a_time,
        count_samples_in_the_dataset,
        count_samples_in_the_collate_function,
        save_the_loader,
        validate_in_each_step,
    ],
)
def test_script_that_resumes_by_itself_is_left_alone(tmp_path, caplog, script):
    assert_resumes_exactly(script, tmp_path)
    assert "iterator" not in caplog.text


def read_on_rank_0_only(rank, directory):
    def train(step_count):
        batches = None if rank else Batches(DataLoader(range(9)))
        with Checkpointer(directory) as ckpt:
            for _ in ckpt.loop({}, step_count):
                if batches:
                    next(batches)

    train(2)
    with pytest.raises(cloudckpt.CheckpointError) as raised:
        train(4)
    return "`batches`" in str(raised.value)


def test_variable_may_exist_on_one_rank_only(tmp_path):
    assert launch(2, read_on_rank_0_only, tmp_path) == [True, True]
