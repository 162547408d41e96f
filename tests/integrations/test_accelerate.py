import itertools
import os
import signal

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import cloudckpt
from cloudckpt import Checkpointer, Preempted, checkpoints
from tests.distributed.jobs import assert_same, launch, run_example
from tests.support.locations import Location


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Noisy(Dataset):
    loaded = 0

    def __len__(self):
        return 17

    def __getitem__(self, index):
        Noisy.loaded += 1
        return torch.tensor([index, *torch.rand(2)]) / 16


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(17))


class Seekable(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 17:
            self.position += 1
            yield Noisy()[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "plain": (Noisy, {}),
    "stateful": (Noisy, {"use_stateful_dataloader": True}),
    "seedable": (Noisy, {"use_seedable_sampler": True}),
    "split": (Noisy, {"split_batches": True}),
    "dispatched": (Noisy, {"dispatch_batches": True}),
    "stream": (Stream, {}),
    "sharded stream": (Stream, {"dispatch_batches": False}),
    "stateful stream": (Seekable, {"use_stateful_dataloader": True}),
}


def train(
    folder, seed, style, kind="plain", *, cut=None, steps=12, accumulate=2, workers=0, in_a_step=1, **settings
):
    """One launch, which gets a notice in its batch number `cut`. It gives its samples and its weights."""
    dataset, options = LOADERS[kind]
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=DataLoaderConfiguration(**options)
    )
    torch.manual_seed(seed * 2 + accelerator.process_index)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        DataLoader(
            dataset(), 4 if accelerator.num_processes == 1 else 2, dataset is Noisy, num_workers=workers
        ),
    )
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}
    seen = []

    def learn(batch):
        if len(seen) == cut:
            os.kill(os.getpid(), signal.SIGTERM)
        seen.append((batch[:, 0] * 16).round().int().tolist())
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with Checkpointer(folder, **settings) as ckpt:
            if style.startswith("epochs"):
                state |= {"loader": loader} if "state" in style else {}
                for _, batches in ckpt.epochs(state, loader, 2):
                    for batch in batches:
                        learn(batch)
            else:
                stream = itertools.chain.from_iterable(itertools.repeat(loader))
                state["data"] = loader
                if style == "Batches":
                    stream = state["data"] = cloudckpt.Batches(loader)
                for _ in ckpt.loop(state, steps):
                    for _ in range(in_a_step):
                        learn(next(stream))
    except Preempted:
        assert cut is not None
    finally:
        signal.signal(signal.SIGTERM, before)
    GradientState._reset_state()  # as a new process would find it
    return seen, model.state_dict()


def cut_everywhere(folder, *job, **settings):
    expected, whole = train(folder / "whole", 0, *job, **settings)
    seen = []
    for number in range(len(expected) + 1):
        batches, weights = train(folder / "cut", number, *job, cut=0, **settings)
        seen += batches
        if not batches:
            break
    assert number >= len(expected) / 3
    assert seen == expected
    assert_same(weights, whole)
    return seen


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("style", ["Batches", "as it is", "epochs"])
def test_a_job_that_is_preempted_at_every_step_ends_with_the_same_weights(tmp_path, style, kind):
    seen = cut_everywhere(tmp_path, style, kind)
    first, second = (list(itertools.chain(*seen[start : start + 5])) for start in (0, 5))
    assert set(first) == set(second) == set(range(17))
    assert (first != second) == ("stream" not in kind)


def test_the_loader_of_epochs_may_be_in_the_state_too(tmp_path):
    cut_everywhere(tmp_path, "epochs, and in the state", "stateful")


def test_workers_resume_too(tmp_path):
    cut_everywhere(tmp_path, "Batches", "stateful", steps=7, workers=1)


def on_two_ranks(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    styles = itertools.cycle(["Batches", "as it is", "epochs"])
    jobs = [*zip(styles, LOADERS, strict=False), ("as it is", "plain"), ("epochs", "plain")]
    return {job: cut_everywhere(folder / " ".join(job), *job) for job in jobs}


def test_two_ranks_with_different_seeds_resume_exactly_and_share_out_each_epoch(tmp_path):
    one, other = launch(2, on_two_ranks, tmp_path)
    for job in one:
        assert one[job] != other[job] and len(one[job][0]) == (1 if job[1] == "split" else 2), job
        if job[1] != "seedable":  # Accelerate needs equal seeds for that sampler
            batches = 9 if job[1] == "split" else 5
            assert set(itertools.chain(*one[job][:batches], *other[job][:batches])) == set(range(17)), job


def test_a_resume_loads_no_used_sample(tmp_path):
    train(tmp_path, 0, "Batches", steps=4)
    Noisy.loaded = 0
    train(tmp_path, 0, "Batches", steps=5)
    assert Noisy.loaded == 1


def test_saves_wait_for_the_end_of_an_accumulation(tmp_path):
    train(tmp_path, 0, "Batches", accumulate=3, every=1, steps=10)
    assert [saved.step for saved in checkpoints(tmp_path)] == [3, 5, 8, 10]  # an epoch's end also steps


def test_a_save_does_not_wait_for_ever_if_every_step_ends_in_mid_accumulation(tmp_path):
    """Accelerate steps at the end of an epoch, which shifts its accumulations against the loop's steps."""
    job = {"in_a_step": 2, "steps": 6}
    _, whole = train(tmp_path / "whole", 0, "Batches", **job)
    assert len(train(tmp_path / "cut", 0, "Batches", cut=4, **job)[0]) == 8
    assert [saved.step for saved in checkpoints(tmp_path / "cut")] == [4]
    assert_same(train(tmp_path / "cut", 1, "Batches", **job)[1], whole)


def test_a_run_that_ends_in_mid_accumulation_goes_on_exactly(tmp_path):
    _, whole = train(tmp_path / "whole", 0, "Batches", accumulate=3)
    train(tmp_path / "raised", 0, "Batches", accumulate=3, steps=2)
    assert_same(train(tmp_path / "raised", 1, "Batches", accumulate=3)[1], whole)


def test_a_loop_written_by_hand_leaves_at_the_end_of_an_accumulation(tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(Preempted), Checkpointer(tmp_path) as ckpt, ckpt.preemption() as preemption:
        os.kill(os.getpid(), signal.SIGTERM)
        for step in range(1, 9):
            with accelerator.accumulate():
                pass
            preemption.check(step, {"accelerator": accelerator})
    signal.signal(signal.SIGTERM, before)
    assert [saved.step for saved in checkpoints(tmp_path)] == [3]


def test_the_accelerator_keeps_its_loss_scale_and_its_count(tmp_path):
    def accelerator(scale):
        made = Accelerator(cpu=True)
        made.scaler = torch.amp.GradScaler("cpu", init_scale=scale)  # Accelerate makes one only for a GPU
        return made

    saved, fresh = accelerator(8.0), accelerator(1024.0)
    saved.step = 6
    Checkpointer(tmp_path).save(1, {"accelerator": saved})
    Checkpointer(tmp_path).restore({"accelerator": fresh})
    assert (fresh.step, fresh.scaler.get_scale()) == (6, 8)


def test_a_stateful_loader_that_saved_its_own_state_goes_on_from_that(tmp_path):
    def prepared():
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        return Accelerator(cpu=True, dataloader_config=config).prepare(DataLoader(range(5)))

    loader = prepared()
    assert [int(batch) for batch in itertools.islice(loader, 2)] == [0, 1]
    Checkpointer(tmp_path).save(2, {"loader": loader})
    loader = prepared()
    Checkpointer(tmp_path).restore({"loader": loader})
    assert [int(batch) for batch in loader] == [2, 3, 4]
    assert isinstance(loader, DataLoader)


def test_a_loader_that_was_read_before_the_loop_is_pointed_out(tmp_path, caplog):
    loader = Accelerator(cpu=True).prepare(DataLoader(range(5)))
    next(iter(loader))
    list(Checkpointer(tmp_path).loop({"loader": loader}, 1))
    assert "state['loader'] has been read already" in caplog.text


def test_the_example_goes_on_when_epochs_is_raised(tmp_path):
    for name, epochs in [("broken", "1"), ("broken", "2"), ("unbroken", "2")]:
        launch(
            1, run_example, "accelerate_loop.py", Location.of(str(tmp_path / name), {}), "--epochs", epochs
        )
    assert_same(*(cloudckpt.load(tmp_path / name)["model"] for name in ("broken", "unbroken")))
