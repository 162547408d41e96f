"""Gradients that no optimizer step has consumed are saved, and no others."""

import pickle
from contextlib import suppress
from copy import deepcopy
from signal import SIGTERM, raise_signal

import pytest
import torch
from torch import nn

import cloudckpt
from cloudckpt import checkpoints
from tests.state.support import exact


class Learner:
    """Accumulates three batches for each optimizer step."""

    def __init__(self, style):
        torch.manual_seed(1)
        self.style, is_sparse = style, style == "sparse"
        self.model = nn.Sequential(nn.Embedding(6, 3, sparse=is_sparse), nn.Linear(3, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0 if is_sparse else 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=style == "scaler")

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def get_state(self):
        if self.style == "nested":
            return {"learner": self}
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def train_batch(self, index):
        if index % 3 == 0 and self.style == "zero_first":
            self.optimizer.zero_grad(set_to_none=False)
        self.scaler.scale(self.model(torch.randint(6, (4,))).square().mean()).backward()
        if index % 3 == 2:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.style != "zero_first":
                self.optimizer.zero_grad(set_to_none=self.style != "keep_tensors")


def run_job(uri, style, method, preempted_index=None):
    learner = Learner(style)
    state = learner.get_state()

    def train_batch(index):
        learner.train_batch(index)
        if index == preempted_index:
            raise_signal(SIGTERM)

    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(uri) as ckpt:
        if method == "loop":
            for index in ckpt.loop(state, steps=9):
                train_batch(index)
        elif method == "epochs":
            for epoch, batches in ckpt.epochs(state, [0, 1, 2, 3, 4], epochs=2):
                for index in batches:
                    train_batch(5 * epoch + index)
        else:
            restored = ckpt.restore(state)
            with ckpt.preemption() as preemption:
                for index in range(restored.step if restored else 0, 9):
                    train_batch(index)
                    preemption.check(index + 1, state)
    return exact(learner.state_dict())


@pytest.mark.parametrize(
    ("style", "method"),
    [(style, "loop") for style in ("plain", "zero_first", "keep_tensors", "sparse", "scaler", "nested")]
    + [("plain", "epochs"), ("plain", "custom")],
)
def test_accumulation_resumes_exactly_after_each_preemption(tmp_path, style, method):
    expected = run_job(tmp_path / "expected", style, method)
    for index in (0, 2, 3, 4):
        run_job(tmp_path / "run", style, method, index)
        assert checkpoints(tmp_path / "run")[-1].step == index + 1
    assert run_job(tmp_path / "run", style, method) == expected


@pytest.mark.parametrize(
    "style", ["zero_first", "zero_in_place_first", "zero_in_place_last", "adversarial", "compiled", "clipped"]
)
def test_consumed_gradients_are_not_stored(tmp_path, style):
    model = nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run_step = torch.compile(optimizer.step, backend="eager") if style == "compiled" else optimizer.step
    with cloudckpt.Checkpointer(tmp_path) as ckpt:
        for _ in ckpt.loop({"model": model, "optimizer": optimizer}, steps=3):
            optimizer.zero_grad(set_to_none="in_place" not in style)
            model(torch.randn(100)).sum().backward()
            run_step()
            if style == "clipped":
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            elif style == "zero_in_place_last":
                optimizer.zero_grad(set_to_none=False)
            elif style == "adversarial":  # the generator's loss reaches the discriminator
                model(torch.randn(100)).sum().backward()
    assert model.weight.grad is not None
    assert sum(path.stat().st_size for path in (tmp_path / "data").iterdir()) < 1.5 * model.weight.nbytes


def test_rollback_restores_the_gradients_of_its_checkpoint(tmp_path):
    learner, gradients = Learner("plain"), {}
    state = learner.get_state()
    with cloudckpt.Checkpointer(tmp_path, every=1, keep_last=9) as ckpt:
        for index in ckpt.loop(state, steps=5):
            learner.train_batch(index)
            gradients[index + 1] = exact([parameter.grad for parameter in learner.model.parameters()])
            for step in (1, 3) if index == 4 else ():
                ckpt.restore(state, step)
                assert exact([parameter.grad for parameter in learner.model.parameters()]) == gradients[step]
                ckpt.stop()


def test_step_hook_allows_a_full_graph(tmp_path):
    cloudckpt.Checkpointer(tmp_path).save(0, {})
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)

    class CustomOptimizer(torch.optim.Optimizer):  # torch's own optimizers break the graph
        def step(self):
            parameter.sub_(parameter.grad / 2)

    optimizer = CustomOptimizer([parameter], {})
    with torch.no_grad():
        torch.compile(lambda: optimizer.step(), fullgraph=True, backend="eager")()
    assert parameter.item() == 0.5


@pytest.mark.parametrize("interrupted_batch", [1, 4])
def test_loop_that_counts_optimizer_steps_repeats_the_accumulation(tmp_path, interrupted_batch):
    def train(uri, last_batch=None):
        learner = Learner("plain")
        with cloudckpt.Checkpointer(uri) as ckpt:
            restored = ckpt.restore(learner.get_state())
            for index in range(3 * restored.step if restored else 0, 9):
                torch.manual_seed(index)
                learner.train_batch(index)
                if index == last_batch:
                    return ckpt.save(index // 3, learner.get_state())
        return exact(learner.state_dict())

    train(tmp_path / "run", interrupted_batch)
    train(tmp_path / "run", 6)
    assert train(tmp_path / "run") == train(tmp_path / "expected")


@pytest.mark.parametrize("saved_step", [4, 5])
@pytest.mark.parametrize("style", ["plain", "zero_first", "zero_after_restore"])
@pytest.mark.parametrize("method", ["save", "check"])
def test_repeated_batch_is_refused_unless_the_gradients_are_cleared(tmp_path, saved_step, style, method):
    def train(end):
        learner, ckpt = Learner(style), cloudckpt.Checkpointer(tmp_path)
        state = learner.get_state()
        restored = ckpt.restore(state)
        if style == "zero_after_restore":
            learner.optimizer.zero_grad(set_to_none=False)
        with ckpt, ckpt.preemption() as preemption:
            for index in range(restored.step // 3 * 3 if restored else 0, end):
                learner.train_batch(index)
                (ckpt.save if method == "save" else preemption.check)(index + 1, state)
            ckpt.save(end, state)

    train(saved_step)
    expected = checkpoints(tmp_path)
    if style == "plain":
        with pytest.raises(cloudckpt.ConfigError, match="zero_grad"):
            train(7)
        assert checkpoints(tmp_path) == expected
    else:
        train(7)


def test_gradients_are_restored_only_with_an_optimizer(tmp_path):
    run_job(tmp_path, "plain", "loop", preempted_index=0)
    assert set(cloudckpt.load(tmp_path)) == {"model", "optimizer", "scaler"}
    for options in ({"only": "model"}, {"strict": False}):
        model = Learner("plain").model
        cloudckpt.Checkpointer(tmp_path).restore({"model": model}, **options)
        assert all(parameter.grad is None for parameter in model.parameters())


def test_consumed_gradient_can_be_serialized(tmp_path):
    model = nn.Linear(1, 1)
    with cloudckpt.Checkpointer(tmp_path / "run") as ckpt:
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters()).step()
        ckpt.save(1, {"gradient": model.bias.grad})
    torch.save(model.bias.grad, tmp_path / "gradient.pt")
    assert torch.load(tmp_path / "gradient.pt", weights_only=True) == 1
    assert cloudckpt.load(tmp_path / "run")["gradient"] == 1
    assert pickle.loads(pickle.dumps(model.bias.grad)) == deepcopy(model.bias.grad) == 1
