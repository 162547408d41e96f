import logging
import random
import threading

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

import cloudckpt
from cloudckpt import Checkpointer, UnsupportedValueError
from tests.distributed.jobs import launch


class Holder:
    def __init__(self, get):
        self.state_dict, self.load_state_dict = get, lambda state: None


def steps_until_refused(folder, state, body=lambda step: None, match="state"):
    done = []
    with pytest.raises(UnsupportedValueError, match=match), Checkpointer(folder) as ckpt:
        for step in ckpt.loop(state, 3000):
            body(step)
            done.append(step)
    return len(done)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [{"a": v}], lambda v: Holder(lambda: {"a": v})])
def test_a_bad_value_is_refused_before_the_first_step(tmp_path, wrap):
    assert steps_until_refused(tmp_path, {"bad": wrap(threading.Lock())}, match=r"state\['bad'\].*lock") == 0


@pytest.mark.parametrize("first_update", [0, 3])
def test_bad_optimizer_state_is_refused_as_soon_as_there_is_some(tmp_path, first_update):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])

    def update(step):
        if step >= first_update:
            optimizer.state[weight]["lock"] = threading.Lock()

    state = {"all": [optimizer]}
    assert steps_until_refused(tmp_path, state, update, r"state\['all'\]\[0\]") == first_update + 1


def test_a_bad_state_of_a_loader_is_refused_once_that_has_been_read(tmp_path):
    class Locking(list):
        def state_dict(self):
            return {"lock": threading.Lock()}

        def load_state_dict(self, state): ...

    batches = cloudckpt.Batches(Locking([1, 2]))
    assert steps_until_refused(tmp_path, {"batches": batches}, lambda _: next(batches)) == 1


def test_what_training_puts_right_is_not_refused(tmp_path):
    late = {}
    state = {
        "lazy": nn.LazyLinear(2),
        "meta": nn.Linear(1, 1, device="meta"),
        "logs": cloudckpt.Folder(tmp_path / "logs"),
        "late": Holder(lambda: {"value": late["value"]}),
    }
    for step in Checkpointer(tmp_path / "run").loop(state, 4):
        if step == 2:
            state["lazy"](torch.ones(3))
            state["meta"].to_empty(device="cpu").reset_parameters()
            (tmp_path / "logs").mkdir()
            late["value"] = 5
    assert cloudckpt.load(tmp_path / "run")["late"] == {"value": 5}


def test_a_state_dict_that_still_fails_after_a_step_is_pointed_out(tmp_path, caplog):
    with pytest.raises(ZeroDivisionError):  # from the save at the break
        for step in Checkpointer(tmp_path).loop({"broken": Holder(lambda: 1 / 0)}):
            assert ("state['broken'] cannot give its state dict" in caplog.text) == (step == 1)
            if step == 1:
                break


def test_a_list_of_schedulers_is_checked_though_it_can_be_iterated(tmp_path):
    class Schedulers(Holder):
        def __iter__(self): ...

        def step(self): ...

    assert steps_until_refused(tmp_path, {"all": Schedulers(lambda: {"lock": threading.Lock()})}) == 0


def test_the_checks_do_not_start_a_loader_inside_an_object(tmp_path):
    class Watched(StatefulDataLoader):
        asked = 0

        def state_dict(self):
            self.asked += 1
            return super().state_dict()

    data = Holder(lambda: data.loader.state_dict())
    data.loader = Watched(range(3))
    for _ in Checkpointer(tmp_path).loop({"data": data}, 3):
        assert data.loader.asked == 0


def test_the_checks_leave_no_trace(tmp_path):
    def train(loop):
        torch.manual_seed(0)
        random.seed(0)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam([{"params": model.parameters(), "count": 0}])
        (group,) = optimizer.param_groups
        optimizer.register_step_post_hook(lambda *_: group.update(count=group["count"] + 1))
        loaders = [StatefulDataLoader(torch.arange(8.0)[:, None], shuffle=True) for _ in range(2)]
        state = {
            "drawing": Holder(lambda: {"draws": [torch.rand(1), random.random()]}),
            "stepping": Holder(lambda: get_optimizer_state_dict(model, optimizer)),
            "loaders": loaders,
        }
        seen = []
        for step in loop(state):
            batch = next(iter(loaders[step // 2]))
            model(batch * torch.rand(1) * random.random()).sum().backward()
            optimizer.step()
            seen.append((batch.item(), model.weight.item(), group["count"]))
        return seen

    assert train(lambda state: Checkpointer(tmp_path).loop(state, 4)) == train(lambda _: range(4))


def refuse_on_one_rank(rank, folder):
    state = {"own": cloudckpt.PerRank(threading.Lock() if rank else 0)}
    assert steps_until_refused(folder / "refused", state) == 0

    lines = []
    logging.getLogger("cloudckpt").addFilter(lambda record: lines.append(record.getMessage()))
    state = {"loss": 0}
    for step in Checkpointer(folder / "warned").loop(state, 2):
        state["loss"] = rank if step == 0 else 0
    return [line for line in lines if "would fail" in line]


def test_all_ranks_learn_of_one_ranks_bad_value_and_a_value_that_differs_is_pointed_out(tmp_path):
    (warning,), others = launch(2, refuse_on_one_rank, tmp_path)
    assert "state['loss'] differs between rank 0 and rank 1" in warning
    assert others == []
