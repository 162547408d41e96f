"""Optimizers, schedulers, scalers and averages go on exactly as an unbroken run does."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import cloudckpt
from tests.state.support import Holder, exact, restore, save


def subclasses(module, base):
    found = {
        name: kind for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)
    }
    return {name: kind for name, kind in found.items() if kind is not base and not name.startswith("_")}


OPTIMIZERS = {name: (kind, {}) for name, kind in subclasses(optim, optim.Optimizer).items()} | {
    "SGD with momentum": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "SGD with sparse momentum": (optim.SGD, {"momentum": 0.9}),
    "AMSGrad": (optim.Adam, {"amsgrad": True, "foreach": True}),
    "fused AdamW": (optim.AdamW, {"fused": True}),
    "centered RMSprop": (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "LBFGS": (optim.LBFGS, {"max_iter": 3}),
}


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]

    def closure():
        optimizer.zero_grad()
        loss = (model(batch) - 1).pow(2).mean()
        loss.backward()
        return loss

    for _ in range(steps):
        batch = torch.randint(6, (8,))
        optimizer.step(closure)
    return exact([model.state_dict(), optimizer.state_dict()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_exactly(uri, name, dtype):
    def make():
        kind, options = OPTIMIZERS[name]
        model = nn.Embedding(6, 4, sparse="sparse" in name.lower(), dtype=dtype)
        return {"optimizer": kind(model.parameters(), lr=0.01, **options), "model": model}

    state = make()
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(0, state)
        train(state, 3)
        checkpointer.save(3, state)
    unbroken = train(state, 3)
    assert train(restore(uri, make()), 3) == unbroken  # into one that has never stepped
    assert train(restore(uri, state), 3) == unbroken
    assert train(restore(uri, state, 0), 6) == unbroken  # from one that had never stepped


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 0.97),
    "StepLR": lambda o: lr.StepLR(o, 7),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [10, 50, 50]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=50),
    "LinearLR": lambda o: lr.LinearLR(o, total_iters=55),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 70, 2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 70),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 7, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 9, mode="triangular2"),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.5, 70),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, factor=0.5, patience=3),
    "SequentialLR": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, 1, 50), lr.ExponentialLR(o, 0.9)], [50]
    ),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 50), lr.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, 55),
}


def test_no_scheduler_of_torch_is_left_out():
    assert subclasses(lr, lr.LRScheduler).keys() <= SCHEDULERS.keys()


@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_at_step_45_in_either_order(uri, name, rate):
    def make():
        groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": rate(value)} for value in (0.1, 0.2)]
        optimizer = optim.SGD(groups, momentum=0.9)
        return {"optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer)}

    def rates(state, steps):
        seen = []
        for _ in range(steps):
            seen.append([(float(g["lr"]), g["momentum"]) for g in state["optimizer"].param_groups])
            state["optimizer"].step()
            state["scheduler"].step(*[1.0] * (name == "ReduceLROnPlateau"))
        return seen

    state = make()
    group = state["optimizer"].param_groups[0]
    if rate is torch.tensor and group["lr"] is group.get("initial_lr"):
        pytest.skip("this torch's scheduler overwrites its own initial rate, with or without a checkpoint")
    rates(state, 45)
    save(uri, state)
    unbroken = rates(state, 20)
    assert rates(restore(uri, make()), 20) == unbroken
    assert rates(restore(uri, dict(reversed(make().items()))), 20) == unbroken


def full_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizers = [optim.AdamW(model[0].parameters()), optim.SGD(model[1:].parameters(), 0.1, momentum=0.9)]
    return {
        "model": model,
        "optimizers": optimizers,
        "scheduler": lr.CosineAnnealingLR(optimizers[0], 10),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "ema": swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)),
    }


def train_fully(state, steps):
    for _ in range(steps):
        state["model"].zero_grad()
        batch = torch.randn(6, 4) * random.random() + float(np.random.randn())
        state["scaler"].scale(state["model"](batch).pow(2).mean()).backward()
        for optimizer in state["optimizers"]:
            state["scaler"].step(optimizer)
        state["scaler"].update()
        state["scheduler"].step()
        state["ema"].update_parameters(state["model"])
    parts = [*state["optimizers"], *(state[key] for key in ("model", "scheduler", "scaler", "ema"))]
    return exact([part.state_dict() for part in parts])


def test_a_whole_training_state_resumes_in_any_order(uri):
    state = full_state()
    train_fully(state, 3)
    save(uri, state)
    unbroken = train_fully(state, 3)
    for order in itertools.islice(itertools.permutations(state), 0, None, 7):
        fresh = full_state()
        assert train_fully(restore(uri, {key: fresh[key] for key in order}), 3) == unbroken


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "meta"]
)
def test_training_goes_on_after_a_restore_in_inference_mode_or_under_a_default_device(uri, context):
    state, fresh = full_state(), full_state()
    train_fully(state, 3)
    with context():
        save(uri, state)
    unbroken = train_fully(state, 2)
    with context():
        restore(uri, fresh)
    assert train_fully(fresh, 2) == unbroken


def test_existing_optimizer_state_is_filled_in_place(uri):
    def addresses():
        return [t.data_ptr() for o in state["optimizers"] for s in o.state.values() for t in s.values()]

    state = full_state()
    train_fully(state, 1)
    save(uri, state)
    before = addresses()
    restore(uri, state)
    assert addresses() == before


def test_new_optimizer_state_is_laid_out_like_its_parameter(uri):
    def make():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": optim.Adam(model.parameters(), fused=True)}

    state = make()
    state["model"](torch.randn(1, 3, 4, 4)).sum().backward()
    state["optimizer"].step()
    save(uri, state)
    model, optimizer = restore(uri, make()).values()
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()


@pytest.mark.parametrize("hooked", [False, True])
def test_optimizer_state_is_not_cast_to_its_parameters_dtype(uri, hooked):
    def make():
        return optim.SGD([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))])

    saved, live = make(), make()
    own = {"master": torch.randn(3), "codes": torch.tensor([1, 257])}
    if hooked:
        live.register_load_state_dict_post_hook(lambda _: None)
    else:
        own |= {"mode": "fast", "history": [torch.tensor([2**40 + 1])]}
    saved.state[saved.param_groups[0]["params"][0]] = own
    save(uri, {"optimizer": saved})
    restore(uri, {"optimizer": live})
    assert exact(live.state_dict()) == exact(saved.state_dict())


def test_how_a_step_is_computed_stays_the_new_jobs_choice(uri):
    model = nn.Embedding(6, 4)
    state = {"model": model, "optimizer": optim.Adam(model.parameters(), lr=0.5)}
    train(state, 1)
    state["optimizer"].param_groups[0]["capturable"] = True  # as on a GPU; it cannot step on a CPU
    save(uri, state)
    state["optimizer"] = optim.Adam(model.parameters(), fused=True)
    train(restore(uri, state), 1)
    group = state["optimizer"].param_groups[0]
    assert (group["lr"], group["fused"], group["capturable"]) == (0.5, True, False)


def test_an_objects_tensors_are_filled_without_a_second_copy(uri):
    saved = Holder(shadow=[torch.randn(3), nn.Parameter(torch.randn(2))], grown=torch.ones(9), decay=0.9)
    save(uri, {"ema": saved})
    shadow = [torch.zeros(3), nn.Parameter(torch.zeros(2))]
    live = Holder(shadow=list(shadow), grown=torch.ones(0), decay=0)
    restore(uri, {"ema": live})
    assert exact(vars(live)) == exact(vars(saved))
    assert all(one is other for one, other in zip(live.shadow, shadow, strict=True))


def test_objects_within_an_objects_state_come_back_as_objects(uri):
    def make(n):
        scheduler = lr.StepLR(optim.SGD([nn.Parameter(torch.ones(1))]), n)
        return Holder(after_warmup=scheduler, more=(torch.Generator().manual_seed(n), n))

    save(uri, {"warmup": make(5), "counts": Holder(seen=cloudckpt.PerRank(5))})
    state = restore(uri, {"warmup": make(1), "counts": Holder(seen=cloudckpt.PerRank(1))})
    warmup = state["warmup"]
    assert warmup.after_warmup.step_size == warmup.more[0].initial_seed() == warmup.more[1] == 5
    assert state["counts"].seen.value == 5
    with pytest.raises(cloudckpt.MismatchError, match=r"\['after_warmup'\] is an object in the checkpoint"):
        restore(uri, {"warmup": Holder()}, only="warmup")


def test_loaded_state_dicts_suit_torchs_own_load_state_dict(uri):
    state, fresh = full_state(), full_state()
    train_fully(state, 2)
    save(uri, state)
    expected, loaded = train_fully(state, 0), cloudckpt.load(uri)
    for key in ("model", "scheduler", "scaler", "ema"):
        fresh[key].load_state_dict(loaded[key])
    for optimizer, saved in zip(fresh["optimizers"], loaded["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
    assert train_fully(fresh, 0) == expected
