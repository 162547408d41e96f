"""With `overlap=True`, a checkpoint holds the state of its own step, however late it is copied."""

import copy
import pickle
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizer_module
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cloudckpt
from cloudckpt import Checkpointer, Tuning
from cloudckpt._state.save import snapshot
from tests.state.wrappers import WRAPPERS
from tests.training.late_copies import held_back

WEIGHTS = {f"model/{layer}.{kind}" for layer in (0, 1, 2) for kind in ("weight", "bias")}


@pytest.fixture
def held():
    torch.manual_seed(0)
    with held_back() as held:
        yield held


def fused_adam(parameters):
    return torch.optim.Adam(parameters, lr=0.1, fused=True)  # torch does not count its writes


def job(make_optimizer=fused_adam):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def backward(state, scale=lambda loss: loss):
    state["optimizer"].zero_grad()
    loss = (state["model"](torch.randn(8, 4)) - 1).square().mean()
    scale(loss).backward()
    return loss


def train(state, step=None):
    backward(state)
    state["optimizer"].step()


def tensors_in(value, path=""):
    if isinstance(value, torch.Tensor):
        return {path: value.detach().clone()}
    value = value.state_dict() if hasattr(value, "state_dict") else value
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {name: tensor for key, item in items for name, tensor in tensors_in(item, f"{path}/{key}").items()}


def assert_holds(uri, step, expected):
    stored = tensors_in(cloudckpt.load(uri, step))
    torch.testing.assert_close({name: stored[name] for name in expected}, expected, rtol=0, atol=0)


def overlapping(uri, **options):
    return Checkpointer(uri, **{"every": 2} | options, tuning=Tuning(overlap=True))


def run(uri, state, take_step=train, **options):
    """Five steps, of which two follow a background save."""
    expected = {}
    with overlapping(uri, **options) as ckpt:
        for step in ckpt.loop(state, steps=5):
            expected[step] = tensors_in(state)
            take_step(state, step)
    for step in (2, 4):
        assert_holds(uri, step, expected[step])


def test_weights_and_moments_are_copied_beside_the_passes_and_buffers_at_once(tmp_path, held):
    def take_step(state, step):
        backward(state)
        assert held.is_holding == (step in (2, 4))
        state["optimizer"].step()
        assert not held.is_holding

    run(tmp_path, job(), take_step)
    moments = {f"optimizer/state/{n}/{key}" for n in range(6) for key in ("step", "exp_avg", "exp_avg_sq")}
    assert held.names == WEIGHTS | moments


def test_a_step_that_comes_at_once_waits(tmp_path, held):
    def take_step(state, step):
        state["optimizer"].step()
        backward(state)

    run(tmp_path, job(), take_step)
    assert held.names >= WEIGHTS


def test_a_skipped_step_an_ema_and_a_tensor_rate(tmp_path, held):
    """Nothing waits in step 2, and yet the average and the rate change."""
    model = job()["model"]
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    optimizer = torch.optim.Adam([*model.parameters(), *ema.parameters()], lr=torch.tensor(0.1))
    scaler = torch.amp.GradScaler("cpu")

    def take_step(state, step):
        backward(state, lambda loss: scaler.scale(loss * (torch.inf if step == 2 else 1)))
        scaler.step(optimizer)
        scaler.update()
        assert held.is_holding == (step == 2)
        ema.update_parameters(model)
        optimizer.param_groups[0]["lr"].mul_(0.5)

    run(tmp_path, {"model": model, "ema": ema, "optimizer": optimizer, "scaler": scaler}, take_step)
    assert held.names >= WEIGHTS


def test_tied_weights_are_late_and_memory_that_something_else_shares_is_not(tmp_path, held):
    state = job()
    model = state["model"]
    model[2].weight = model[0].weight
    model.register_buffer("alias", model[0].bias.data)
    state["row"] = model[2].bias.data[1:]

    def take_step(state, step):
        model.alias.add_(1)
        state["row"].add_(1)
        train(state)

    run(tmp_path, state, take_step)
    assert {name for name in held.names if "optimizer" not in name} == {
        "model/0.weight",
        "model/1.weight",
        "model/1.bias",
    }


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_overlaps_only_if_its_own_step_waits(tmp_path, held, name):
    run(tmp_path, job(lambda parameters: WRAPPERS[name](fused_adam(parameters))))
    assert bool(held.names) == (name in ("bare", "Twice", "Forgetful"))


def test_an_optimizer_is_copied_at_once_if_its_wrapper_is(tmp_path, held):
    state = job(lambda parameters: WRAPPERS["Forwarding"](fused_adam(parameters)))
    run(tmp_path, state | {"inner": state["optimizer"].base})
    assert not held.names


def test_accelerates_wrapper(tmp_path, held):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        run(tmp_path, job(lambda parameters: Accelerator(cpu=True).prepare(fused_adam(parameters))))
    finally:
        AcceleratorState._reset_state(True)
    assert held.names >= WEIGHTS


def test_optimizer_state_of_a_tensor_subclass(tmp_path, held):
    from torchao.optim import Adam8bit

    def make():
        model = nn.Linear(4, 1024)
        return {"model": model, "optimizer": Adam8bit(model.parameters())}

    def moment(state):
        return state["optimizer"].state[state["model"].weight]["exp_avg"].dequantize()

    state, restored = make(), make()
    with overlapping(tmp_path) as ckpt, torch.compiler.set_stance("force_eager"):
        for _ in ckpt.loop(state, steps=3):
            expected = moment(state) if held.names else None
            train(state)
        ckpt.restore(restored, 2)
    assert torch.equal(moment(restored), expected)
    assert any("exp_avg/" in name for name in held.names)


class Shifting(torch.optim.SGD):
    def shift(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(0.01)


class ScheduleFree(Shifting):
    train = eval = Shifting.shift


class WritesBeforeClosure(Shifting):
    def step(self, closure):
        self.shift()
        return super().step(closure)


def test_a_schedule_free_optimizer_is_copied_at_once(tmp_path, held):
    def take_step(state, step):
        state["optimizer"].train()
        train(state)
        state["optimizer"].eval()

    run(tmp_path, job(ScheduleFree), take_step)


@pytest.mark.parametrize("make", [fused_adam, torch.optim.LBFGS, WritesBeforeClosure])
def test_a_closure_runs_beside_the_copy_in_torchs_own_optimizers(tmp_path, held, make):
    beside = []

    def take_step(state, step):
        def closure():
            beside.append(held.is_holding)
            return backward(state)

        assert state["optimizer"].step(closure) > 0

    run(tmp_path, job(make), take_step)
    assert held.names >= WEIGHTS
    assert sum(beside) == (0 if make is WritesBeforeClosure else 2)


def test_optimizers_that_step_in_the_backward_pass(tmp_path, held):
    model = job()["model"]
    optimizers = {parameter: fused_adam([parameter]) for parameter in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    state = {"model": model, "optimizers": list(optimizers.values())}
    run(tmp_path, state, lambda *_: model(torch.randn(8, 4)).square().mean().backward())
    assert held.names >= WEIGHTS


def test_a_step_that_was_compiled_before_the_loop(tmp_path, held, caplog):
    state = job(lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    compiled = torch.compile(lambda: state["optimizer"].step(), backend="eager")

    def take_step(*_):
        backward(state)
        compiled()

    take_step()
    run(tmp_path, state, take_step)
    assert held.names == WEIGHTS and "overlap" not in caplog.text


class Plain(torch.optim.Optimizer):
    """torch's own optimizers have a graph break, and this has none."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(torch.sign(parameter.grad))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_fullgraph_fails_with_a_message_that_names_overlap(tmp_path, held, fresh_compiler):
    state = job(Plain)
    compiled = torch.compile(state["optimizer"].step, backend="eager", fullgraph=True)

    def take_step(*_):
        backward(state)
        compiled()

    take_step()
    with pytest.raises(RuntimeError, match="overlap=True"):
        run(tmp_path, state, take_step)
    take_step()


def test_an_optimizer_outside_the_state_neither_waits_nor_is_compiled_again(tmp_path, held, fresh_compiler):
    other, graphs = job(Plain), []
    compiled = torch.compile(other["optimizer"].step, backend=lambda graph, _: graphs.append(graph) or graph)

    def take_step(state, step):
        backward(other)
        compiled()
        assert held.is_holding == (step in (2, 4)) and len(graphs) == 1
        train(state)

    run(tmp_path, job(), take_step)


@pytest.mark.parametrize(
    "alias", [lambda parameter: parameter, lambda parameter: nn.Parameter(parameter.data[1:])]
)
def test_an_optimizer_outside_the_state_waits_if_it_shares_memory(tmp_path, held, alias):
    def take_step(state, step):
        weight = alias(state["model"][0].weight)
        weight.grad = torch.ones_like(weight)
        fused_adam([weight]).step()
        train(state)

    run(tmp_path, job(), take_step)
    assert held.names >= WEIGHTS


def test_a_capturable_optimizer_is_copied_at_once(tmp_path, held):
    """Its step is called in some steps, and in others replayed from a graph, which runs no hook."""
    state = job(Shifting)
    state["optimizer"].param_groups[0]["capturable"] = True
    run(tmp_path, state, lambda state, step: train(state) if step % 2 else state["optimizer"].shift())


def test_a_restore_from_another_run_waits(tmp_path, held):
    """As when a population's worker takes over the weights of a better one."""
    with Checkpointer(tmp_path / "better") as better:
        better.save(1, {"model": job()["model"]})

        def take_step(state, step):
            better.restore({"model": state["model"]})
            train(state)

        run(tmp_path / "run", job(), take_step)
    assert held.names >= WEIGHTS


def test_late_tensors_follow_others_of_any_size(tmp_path, held):
    state = job() | {"odd": torch.ones(3, dtype=torch.uint8), "empty": torch.ones(0)}
    state["model"].register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    state["model"].double()
    places, copy_all = [], snapshot.run_copies

    def noting(pairs):
        pairs = list(pairs)
        places.extend((torch.frombuffer(to, dtype=torch.uint8).data_ptr(), source) for source, to in pairs)
        copy_all(pairs)

    with mock.patch.object(snapshot, "run_copies", noting):
        run(tmp_path, state)
    assert places and not any(address % source.element_size() for address, source in places)


def test_epochs_from_a_config_file(tmp_path, held):
    (config := tmp_path / "job.yaml").write_text(f"uri: {tmp_path}/run\nevery: 2\ntuning:\n  overlap: true")
    state, expected = job(), []
    with Checkpointer.from_config(config) as ckpt:
        for _, batches in ckpt.epochs(state, [0, 1, 2, 3], epochs=2):
            for _ in batches:
                expected.append(tensors_in(state))
                train(state)
    for step in (2, 4, 6):
        assert_holds(tmp_path / "run", step, expected[step])
    assert held.names >= WEIGHTS


def test_the_setting_is_checked():
    assert Tuning(overlap="no").overlap is Tuning().overlap is False
    with pytest.raises(cloudckpt.ConfigError, match="overlap cannot be 'often'"):
        Tuning(overlap="often")


def scramble(state):
    for parameter in state["model"].parameters():
        parameter.data.add_(1)


@pytest.mark.parametrize("way", ["break", "error", "close", "restore", "notice", "new data"])
def test_whatever_follows_the_save_finds_it_copied(tmp_path, held, way):
    state = job()
    with overlapping(tmp_path) as ckpt:
        ckpt.save(0, state)
        steps = ckpt.loop(state)
        for _ in range(2):
            next(steps)
            train(state)
        expected = tensors_in(state)
        next(steps)
        assert held.is_holding
        if way == "break":
            iter(steps)  # a `for` statement ends, while something still refers to the loop
        elif way == "error":
            steps.close()
        elif way == "close":
            ckpt.close()
        elif way == "restore":
            ckpt.restore(state, 0)
        elif way == "notice":
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(cloudckpt.Preempted):
                next(steps)
        else:
            state["model"].double()
        scramble(state)
    assert_holds(tmp_path, 2, expected)


def test_save_async_still_copies_everything_at_once(tmp_path, held):
    state = job()
    with overlapping(tmp_path, every=100) as ckpt:
        for step in ckpt.loop(state, steps=2):
            train(state)
            if step == 0:
                expected = tensors_in(state)
                ckpt.save_async(1, state)
                scramble(state)
    assert_holds(tmp_path, 1, expected)
    assert not held.names


def test_the_optimizer_is_untouched_and_no_hook_outlasts_the_loop(tmp_path, held):
    def hooks():
        return {*optimizer_module._global_optimizer_pre_hooks, *optimizer_module._global_optimizer_post_hooks}

    def take_step(state, step):
        for twin in (copy.deepcopy(state["optimizer"]), pickle.loads(pickle.dumps(state["optimizer"]))):
            assert len(twin.state) == len(state["optimizer"].state)
        train(state)

    state = job()
    before = hooks(), set(vars(state["optimizer"]))
    run(tmp_path, state, take_step)
    assert (hooks(), set(vars(state["optimizer"]))) == before


def test_a_write_that_breaks_the_promise_ends_overlap_and_the_save_is_made_again(tmp_path, held, caplog):
    state, expected = job(), {}
    with overlapping(tmp_path, every=3) as ckpt:
        for step in ckpt.loop(state, steps=5):
            expected[step] = tensors_in(state)
            with torch.no_grad():
                state["model"][2].weight.clamp_(-0.1, 0.1)
            train(state)
            if ckpt._launch.saver.is_saving:
                ckpt._launch.saver._pending.future.exception()  # it ends within this step
    assert [saved.step for saved in cloudckpt.checkpoints(tmp_path)] == [4, 5]
    assert_holds(tmp_path, 4, expected[4])
    assert "'model/2.weight' was written while a save was copying it" in caplog.text


def test_a_failing_copy_frees_the_step_and_fails_the_save(tmp_path, held, monkeypatch):
    def fail(_):
        raise RuntimeError("the copy broke")

    monkeypatch.setattr(snapshot, "run_copies", fail)
    with pytest.raises(RuntimeError, match="the copy broke"):
        run(tmp_path, job())
    assert not cloudckpt.checkpoints(tmp_path)


def test_an_interrupted_wait_gives_the_save_up(tmp_path, held):
    def interrupt():
        raise KeyboardInterrupt

    state, held.while_waiting = job(), interrupt
    with pytest.raises(cloudckpt.MismatchError, match="overlap"), overlapping(tmp_path) as ckpt:
        steps = ckpt.loop(state)
        with pytest.raises(KeyboardInterrupt):
            while True:
                next(steps)
                train(state)
        scramble(state)
        held.while_waiting = lambda: None
    assert not cloudckpt.checkpoints(tmp_path)


def test_the_wait_of_a_step_counts_as_stall(tmp_path, held, skip_time):
    state, events = job(), []
    with overlapping(tmp_path, on_event=events.append) as ckpt:
        held.while_waiting = lambda: skip_time(1000)
        for step in ckpt.loop(state, steps=3):
            if step == 2:
                skip_time(5000)  # the passes, which are no stall
            train(state)
            ckpt.wait()
            recorded = ckpt._launch.saver.last_committed
        cost = ckpt._launch.run.writer.failure_statistics.save_cost
    first = next(event for event in events if event.kind == "saved")
    assert 1000 < first.stall_seconds < 2000 and 1000 < recorded.summary.timings.stall < 2000
    assert 1000 < cost - 5000 < 2000  # the slower step beside the save counts too
