"""Optimizer state is saved and restored through wrappers and other libraries' optimizers."""

import pytest
import torch
from torch.optim import lr_scheduler

import cloudckpt
from tests.state.optimizers import every_wrapper, job, layers, moments, saved, train
from tests.state.support import exact, restore, save
from tests.state.wrappers import Forgetful, Forwarding


@every_wrapper
def test_float32_state_of_bfloat16_weights_is_kept_through_a_wrapper(uri, wrap):
    state, fresh = (job(wrap, model=layers().bfloat16()) for _ in range(2))
    train(state)
    base = getattr(state["optimizer"], "base", state["optimizer"])
    base.state[state["model"]["a"].weight]["master"] = torch.randn(3, 3)
    save(uri, state)
    assert moments(restore(uri, fresh), "a") == moments(state, "a")


def test_a_schedule_still_reaches_an_optimizer_that_its_wrapper_leaves_out(uri):
    def make():
        state = job(lambda base: Forwarding(Forgetful(base)))
        return state | {"scheduler": lr_scheduler.StepLR(state["optimizer"].base, 1, 0.5)}

    unbroken = train(saved(uri, make()))
    assert train(restore(uri, make())) == unbroken
    assert list(cloudckpt.load(uri)["optimizer"]["wrapped_optimizers"]["base"]) == ["state", "param_groups"]
    with pytest.raises(cloudckpt.MismatchError, match="wraps an optimizer as its base in the checkpoint"):
        restore(uri, job(), only="optimizer")


def test_an_optimizer_that_is_in_the_state_is_not_saved_again_with_its_wrapper(uri):
    def make():
        state = job(Forgetful)
        return state | {"base": state["optimizer"].base}

    unbroken = train(saved(uri, make()))
    assert list(cloudckpt.load(uri)["optimizer"]) == ["state", "param_groups"]
    assert train(restore(uri, make())) == unbroken


def test_a_wrapper_may_hold_its_optimizer_in_its_state_dict(uri):
    class Holding(Forwarding):
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    unbroken = train(saved(uri, job(Holding)))
    assert train(restore(uri, job(Holding, ["cba"]))) == unbroken


def test_a_wrapper_that_rewrites_what_its_optimizer_holds_has_left_nothing_out(uri):
    library = pytest.importorskip("pytorch_optimizer")
    unbroken = train(saved(uri, job(library.TRAC)))
    assert train(restore(uri, job(library.TRAC))) == unbroken


def test_state_with_a_librarys_own_objects_needs_only_register(uri):
    library = pytest.importorskip("pytorch_optimizer")

    def make():
        model = layers()
        return {"model": model, "optimizer": library.Conda(model.parameters(), update_proj_gap=2)}

    with pytest.raises(cloudckpt.UnsupportedValueError, match=r"GaLoreProjector. Pass its class to"):
        saved(uri, state := make())
    cloudckpt.register(type(state["optimizer"].state[state["model"]["a"].weight]["projector"]))
    unbroken = train(saved(uri, state))
    assert train(restore(uri, make())) == unbroken


def test_objects_prepared_by_accelerate(uri):
    accelerate = pytest.importorskip("accelerate")

    def make(groups):
        optimizer, model = job(groups=groups).values()
        optimizer.param_groups[groups.index("c")].update(lr=0.5)
        scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
        prepared = accelerate.Accelerator(cpu=True).prepare(model, optimizer, scheduler)
        return dict(zip(("model", "optimizer", "scheduler"), prepared, strict=True))

    unbroken = train(saved(uri, make(("ab", "c"))))
    assert train(restore(uri, make(("c", "ba")))) == unbroken


@pytest.mark.parametrize(
    "own", [list(range(6)), {f"p{n}": torch.ones(()) * n for n in range(6)}], ids=["list", "dict"]
)
def test_a_wrappers_unknown_layout_is_not_rearranged(uri, own):
    class Counting(Forwarding):
        def state_dict(self):
            return {"base": self.base.state_dict(), "counts": own}

    saved(uri, job(Counting))
    with pytest.raises(cloudckpt.MismatchError, match=r"keeps .* under \['counts'\]"):
        restore(uri, job(Counting, ["cba"]))


def test_state_that_goes_by_no_position_is_handed_over_as_it_is(uri):
    class Schedule(Forwarding):
        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    class Named(Forwarding):
        def state_dict(self):
            return {"sums": self.sums}

        def load_state_dict(self, state):
            self.sums = state["sums"]

    def make(order, count):
        base, model = job(groups=[order]).values()
        schedule, named = Schedule(base), Named(base)
        schedule.count, named.sums = count, {name: torch.randn(3) for name, _ in model.named_parameters()}
        return {"model": model, "schedule": schedule, "named": named}

    save(uri, state := make("abc", 7))
    fresh = restore(uri, make("cba", 0))
    assert (fresh["schedule"].count, exact(fresh["named"].sums)) == (7, exact(state["named"].sums))
