"""Optimizers whose state is spread over the ranks."""

import pytest
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import cloudckpt
from tests.distributed.jobs import assert_same, launch
from tests.distributed.models import line
from tests.state.optimizers import layers, train
from tests.state.support import restore, save
from tests.state.wrappers import WRAPPERS


def job(order="abc", kind=ZeroRedundancyOptimizer, **options):
    model = layers()
    parameters = [p for name in order for p in model[name].parameters()]
    if kind is ZeroRedundancyOptimizer:
        options["optimizer_class"] = optim.Adam
    optimizer = kind(parameters, lr=0.1, foreach=False, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def rolls_back_and_resumes(root):
    state = job()
    with cloudckpt.Checkpointer(root / "zero") as ckpt:
        ckpt.save(0, state)
        train(state)
        ckpt.save(3, state)
    unbroken = train(state)
    for fresh in job(), job("cab"), job(parameters_as_bucket_view=True), job(kind=optim.Adam), state:
        assert train(restore(root / "zero", fresh)) == unbroken
    assert len(state["optimizer"].optim.state) < 6 and not state["optimizer"].state
    assert train(restore(root / "zero", state, 0), 6) == unbroken
    return unbroken


def resumes_under_a_wrapper(root):
    for name in ("Forwarding", "ByPlace", "ByList"):
        state, fresh = job(), job("bca")
        for each in state, fresh:
            each["optimizer"] = WRAPPERS[name](each["optimizer"])
            each["optimizer"].slow = each["optimizer"].slow if name != "Forwarding" else lambda parameter: {}
        train(state)
        save(root / name, state)
        assert train(restore(root / name, fresh)) == train(state)


def resumes_from_a_consolidated_state_dict(root):
    train(state := job())
    with cloudckpt.Checkpointer(root / "consolidated") as ckpt:
        gathered = []
        for rank in range(2):
            state["optimizer"].consolidate_state_dict(rank)
            if rank == state["optimizer"].rank:
                gathered.append(state["optimizer"].state_dict())
        ckpt.save(3, state | {"optimizer": gathered[0]})
    assert train(restore(root / "consolidated", job())) == train(state)


def gains_and_loses_a_group(root):
    def add_group():
        state["optimizer"].add_param_group({"params": list(state["model"]["c"].parameters()), "lr": 0.3})

    train(state := job("ab"))
    save(root / "groups", state, 3)
    add_group()
    train(state)
    save(root / "groups", state, 6, resume="none")
    unbroken = train(state)
    fresh = restore(root / "groups", job("ab"))
    assert train(fresh) == unbroken
    save(root / "groups", fresh, 9, resume="none")
    save(root / "groups", restore(root / "groups", state, 3), 4, resume="none")
    add_group()
    assert train(state, 6) == unbroken


def refuses_what_cannot_come_back(root):
    train(state := job())
    save(root / "per-rank", own := state | {"optimizer": cloudckpt.PerRank(state["optimizer"])})
    unbroken = train(state)
    restore(root / "per-rank", own)
    assert train(state) == unbroken
    fresh = job("bac")
    with pytest.raises(cloudckpt.MismatchError, match="inside a PerRank"):
        restore(root / "per-rank", fresh)
    overlapped = ZeroRedundancyOptimizer(fresh["model"].parameters(), optim.Adam, overlap_with_ddp=True)
    with pytest.raises(cloudckpt.UnsupportedValueError, match="overlap_with_ddp"):
        save(root / "overlap", {"optimizer": overlapped})


def agrees_on_an_optimizer_without_state(root, rank):
    model = layers()
    state = {"model": model, "optimizer": optim.SGD(list(model.parameters())[:: 1 if rank else -1], lr=0.1)}
    save(root / "stateless", state | {"model": nn.parallel.DistributedDataParallel(model)})
    state["optimizer"].param_groups[0]["lr"] = 0.5
    assert restore(root / "stateless", state)["optimizer"].param_groups[0]["lr"] == 0.1


def shards_a_wrappers_state(root):
    def make(step):
        model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh=line())
        return {
            "model": model,
            "optimizer": WRAPPERS["ByPlace"](optim.Adam(list(model.parameters())[::step])),
        }

    def weights_after_training(state):
        for _ in range(3):
            for parameter in state["model"].parameters():
                parameter.grad = parameter.detach().sin()
            state["optimizer"].step()
        return [parameter.full_tensor() for parameter in state["model"].parameters()]

    weights_after_training(state := make(1))
    save(root / "fsdp", state)
    assert_same(weights_after_training(restore(root / "fsdp", make(-1))), weights_after_training(state))


def on_two_ranks(rank, root):
    resumes_under_a_wrapper(root)
    resumes_from_a_consolidated_state_dict(root)
    gains_and_loses_a_group(root)
    refuses_what_cannot_come_back(root)
    agrees_on_an_optimizer_without_state(root, rank)
    shards_a_wrappers_state(root)
    return rolls_back_and_resumes(root)


def resume(rank, root):
    return train(restore(root / "zero", job()))


def test_spread_state_resumes_on_any_number_of_ranks(tmp_path):
    unbroken, _ = launch(2, on_two_ranks, tmp_path)
    assert launch(3, resume, tmp_path) == [unbroken] * 3

    plain, loaded = job(kind=optim.Adam), cloudckpt.load(tmp_path / "zero")
    for key, value in plain.items():
        value.load_state_dict(loaded[key])
    assert train(plain) == unbroken
