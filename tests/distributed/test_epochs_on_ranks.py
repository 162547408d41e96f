import os
import signal

import torch
from torch.utils.data import DataLoader, DistributedSampler

from cloudckpt import Checkpointer, PerRank, Preempted, checkpoints
from tests.distributed import models
from tests.distributed.jobs import KILLED, assert_same, die, launch

SAMPLES = list(enumerate(models.noise(1, 14, 5)))


def train(rank, folder, kind, seed=0, *, before_batch=lambda ckpt, state, count: None, **settings):
    """One launch. It gives each batch that ran, with the ends of the epochs, and the state."""
    state = models.build(kind, seed) | {"heads": 0, "draws": PerRank([])}
    loader = DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES), drop_last=True)
    seen, count = [], 0
    try:
        with Checkpointer(folder, **settings) as ckpt:
            for epoch, batches in ckpt.epochs(state, loader, 2):
                state["heads"] += 1
                for numbers, inputs in batches:
                    count += 1
                    if before_batch(ckpt, state, count):
                        continue
                    seen.append((epoch, numbers.tolist()))
                    models.train_step(state, inputs * torch.rand(()))
                state["draws"].value.append(float(torch.rand(())))
                seen.append((epoch, "end"))
    except Preempted:
        pass
    return seen, (models.whole(state), state["heads"], state["draws"].value)


def cut_and_roll_back(rank, folder):
    signal.signal(signal.SIGTERM, lambda *_: None)

    def notice_to_one_rank(ckpt, state, count):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    for kind in ("ddp", "fsdp"):
        expected, whole = train(rank, folder / kind / "whole", kind)
        seen = []
        for seed in range(len(expected)):
            ran, state = train(rank, folder / kind / "cut", kind, seed, before_batch=notice_to_one_rank)
            if not ran:
                break
            assert ran[0][1] != "end"
            seen += ran
        assert seed > 2 and seen == expected
        assert_same(state, whole)

        for step in (2, 4):  # in the epoch before, and in the same one

            def roll_back(ckpt, state, count, step=step):
                return count == 6 and ckpt.restore(state, step)

            assert_same(
                train(rank, folder / kind / str(step), kind, before_batch=roll_back, every=1)[1], whole
            )
    return expected


def test_ddp_and_fsdp_resume_and_roll_back_exactly_in_any_batch(tmp_path):
    one, other = launch(2, cut_and_roll_back, tmp_path)
    for epoch in (0, 1):
        numbers = [n for e, batch in one + other if e == epoch and batch != "end" for n in batch]
        assert len(set(numbers)) == len(numbers) == 12
    assert one[0][1] != one[4][1]  # the sampler was told the epoch


def die_in_the_last_batch(rank, folder):
    def kill(ckpt, state, count):
        if count == 7:
            ckpt.wait()
            die()

    train(rank, folder, "ddp", before_batch=kill, every=1)


def go_on(rank, folder):
    return [batch == "end" for _, batch in train(rank, folder, "ddp")[0]]


def test_after_a_kill_more_ranks_go_on_with_an_epoch_that_is_not_empty(tmp_path):
    assert launch(1, die_in_the_last_batch, tmp_path) == [KILLED]
    assert checkpoints(tmp_path)[-1].step == 6  # as many samples as a whole epoch of two ranks has
    assert launch(2, go_on, tmp_path) == [[False, True, False, False, False, True]] * 2
