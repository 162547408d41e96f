import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cloudckpt
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.legacy import fuzz, lua

modes = pytest.mark.parametrize("mode", [{}, {"long": "i"}, {"text": True}, {"cuda": True}], ids=str)
ONES = torch.ones(2)


def layer(value):
    return lua.sequential(lua.module("nn.Linear", weight=torch.full((1, 2), float(value))))


@modes
def test_every_element_type_and_plain_value_comes_back(old, imported, mode):
    tensors = {stem: torch.arange(9, 15).view(2, 3).to(dtype) for dtype, stem in lua.STEMS.items()}
    plain = {"n": 0.1, "s": "é\n", "none": "", "raw": b"\xff", "yes": True, "list": ["a", [1.0]], "empty": {}}
    tree = imported(lua.save(old / "x.t7", {"tensors": tensors, "plain": plain}, **mode))
    assert_close(tree["tensors"], tensors, rtol=0, atol=0)
    assert tree["plain"] == plain


@modes
def test_views_of_one_storage_count_from_one(old, imported, mode):
    flat = lua.Storage(torch.arange(10.0))
    views = [lua.View(flat, 2, [2, 3], [1, 2]), lua.View(flat, 9, [2], [1]), torch.empty(0), flat]
    expected = [[[1, 3, 5], [2, 4, 6]], [8, 9], [], [*range(10)]]
    assert [view.tolist() for view in imported(lua.save(old / "x.t7", views, **mode))["value"]] == expected


@pytest.mark.parametrize("wrapper", ["none", "old table", "table", "gpu"])
def test_a_model_restores_into_the_matching_sequential(old, run, wrapper):
    torch.manual_seed(0)
    source, target = (
        nn.Sequential(
            nn.Conv2d(2, 3, (2, 3)),
            nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()),
            nn.Flatten(),
            nn.Linear(6, 2),
        ).eval()
        for _ in range(2)
    )
    conv, norm = source[0].requires_grad_(False), source[1][0].requires_grad_(False)
    norm.running_mean.normal_(), norm.running_var.uniform_(1, 2), norm.weight.normal_()
    statistics = {"running_mean": norm.running_mean, "running_std": (norm.running_var + 1e-3).rsqrt()}
    model = lua.sequential(
        lua.module(
            "nn.SpatialConvolutionMM", weight=conv.weight.view(3, 12), bias=conv.bias, kH=2, kW=3, finput=ONES
        ),
        lua.sequential(
            lua.module(
                "cudnn.SpatialBatchNormalization", weight=norm.weight, bias=norm.bias, eps=1e-3, **statistics
            ),
            lua.module("nn.ReLU"),
        ),
        lua.module("nn.View", size=lua.Storage(torch.tensor([6]))),
        lua.linear(source[3]),
    )
    model = {
        "none": model,
        "old table": lua.Object("nn.DataParallelTable", modules=[model, layer(9)]),
        "table": lua.Object("nn.DataParallelTable", version="V 3", before=[[1, 2]], modules=[model]),
        "gpu": lua.Object("nn.GPU", version="V 1.0", before=[["torch.CudaTensor", 1]], modules=[model]),
    }[wrapper]
    import_checkpoints(lua.save(old / "model.net", model, cuda=True), run)
    with cloudckpt.Checkpointer(run) as checkpointer:
        checkpointer.restore({"model": target})
    images = torch.randn(4, 2, 3, 3)
    assert_close(target(images), source(images))


def test_a_temporal_convolution_computes_the_same_as_conv1d(old, imported):
    weight, frames = torch.randn(4, 3 * 2), torch.randn(3, 2)
    state = imported(lua.save(old / "x.t7", lua.module("nn.TemporalConvolution", weight=weight, kW=3)))
    assert_close(torch.conv1d(frames.T, state["model"]["weight"]).flatten(), weight @ frames.flatten())


def test_weight_norm_becomes_the_weight_that_it_stands_for(old, imported):
    inner = lua.module("nn.Linear", bias=torch.ones(1))
    normed = lua.module(
        "nn.WeightNorm", modules=[inner], v=torch.tensor([[3.0, 4.0]]), g=torch.tensor([10.0])
    )
    expected = {"0.weight": torch.tensor([[6.0, 8.0]]), "0.bias": torch.ones(1)}
    assert_close(imported(lua.save(old / "x.t7", lua.sequential(normed)))["model"], expected)


def test_a_custom_module_keeps_its_parameters_and_named_children(old, imported):
    shared = layer(1)
    custom = lua.module(
        "nn.Mine", version=None, alpha=ONES, gradAlpha=ONES, buffer=ONES, left=shared, right=shared
    )
    shared.fields["owner"] = custom
    assert [*imported(lua.save(old / "x.t7", custom))["model"]] == [
        "alpha",
        "left.0.weight",
        "right.0.weight",
    ]


def test_a_graph_nested_far_deeper_than_pythons_stack_is_read(old, imported):
    model = lua.dumps(lua.Object("nn.gModule", modules=[layer(3)], innode="CHAIN"), text=True)
    chain = b"".join(b"3\n%d\n1\n5\n1\n" % ref for ref in range(100, 20_000)) + b"0\n"
    (old / "x.t7").write_bytes(model.replace(lua.dumps("CHAIN", text=True), chain))
    assert imported(old / "x.t7")["model"]["0.0.weight"].tolist() == [[3, 3]]


@pytest.mark.parametrize("tag", [6, 7, 8])
def test_functions_and_cycles_are_dropped_by_name_and_what_follows_is_whole(old, imported, caplog, tag):
    function = lua.Function(tag, [ONES])
    if tag > 6:
        function.upvalues.append(function)
    root = {"hook": function, "after": ONES}
    root["itself"] = root
    tree = imported(lua.save(old / "x.t7", root))
    assert (tree["hook"], tree["after"].tolist(), tree["itself"]) == (None, [1, 1], None)
    assert "hook dropped (a Lua function); itself dropped" in caplog.text


def test_tds_containers_and_odd_keys_keep_their_values(old, imported):
    root = {
        "hash": lua.Object("tds.Hash", version="V 0", count=1, before=["k", 2]),
        "vec": lua.Object("tds.Vec", version="V 0", count=2, before=["a", "b"]),
        "counter": lua.Object("tds.AtomicCounter", version="V 0", count=7),
        "keys": lua.Pairs([(True, "a"), (1, "b"), (["list"], "c")]),
        "w": ONES,
    }
    tree = imported(lua.save(old / "x.t7", root))
    assert (tree["hash"], tree["vec"], tree["counter"]) == ({"k": 2}, ["a", "b"], 7)
    assert tree["keys"] == {True: "a", "#1": {"key": 1, "value": "b"}, "#2": {"key": ["list"], "value": "c"}}


def test_per_module_optimizer_state_goes_by_the_modules_name(old, imported):
    first, second = (lua.linear(nn.Linear(2, 2)) for _ in range(2))
    states = lua.Pairs([(second, [{"t": 2}, {"t": 2}]), (first, [{"t": 1}, {"t": 1}])])
    root = {"model": lua.sequential(first, second), "optimizer": lua.Object("nn.Optim", optim_state=states)}
    tree = imported(lua.save(old / "x.t7", root))
    assert tree["optimizer"] == {"optim_state": {"0": [{"t": 1}] * 2, "1": [{"t": 2}] * 2}}


@modes
def test_a_file_cut_at_any_byte_is_refused(old, refused, mode):
    data = lua.dumps({"w": ONES, "n": 12.5}, **mode)
    for length in range(4, len(data)):
        (old / "x.t7").write_bytes(data[:length])
        assert "truncated" in refused(old / "x.t7"), length


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (1, [3], [1], "reaches past"),
        (2, [2], [1], "reaches past"),
        (0, [2], [1], "impossible"),
        (2, [2], [-1], "impossible"),
        (1, [2**27], [0], "rests on only 2"),
        (1, [1] * 65, [1] * 65, "65 dimensions"),
    ],
)
def test_a_view_that_does_not_fit_its_storage_is_refused(old, refused, offset, shape, strides, cause):
    view = lua.View(lua.Storage(ONES), offset, shape, strides)
    assert cause in refused(lua.save(old / "x.t7", view, text=True))


def test_a_small_file_cannot_unfold_without_bound(old, refused, monkeypatch):
    monkeypatch.setattr("cloudckpt._tools.importers.converter.MAX_VALUES", 10_000)
    table, model = [ONES], layer(1)
    for _ in range(40):
        table, model = [table, table], lua.sequential(model, model)
    for root in (table, model):
        assert "unfolds" in refused(lua.save(old / "x.t7", root))


def test_a_mutated_file_is_read_or_refused_with_a_cause(tmp_path):
    files = fuzz.torch7_files()
    assert {fuzz.attempt(tmp_path / "x", files, seed) for seed in range(1000)} == {"read", "refused"}


@pytest.fixture
def folder(old):
    for epoch in (9, 10, 11):
        lua.save(old / f"model_{epoch}.t7", layer(epoch))
        lua.save(old / f"optimState_{epoch}.t7", {"dfdx": ONES * epoch, "learningRate": 0.1})
    lua.save(old / "model_best.t7", layer(10))
    pointer = {"epoch": 11, "modelFile": "/gone/model_11.t7", "optimFile": "C:\\gone\\optimState_11.t7"}
    lua.save(old / "latest.t7", pointer | {"top1": 23.5})
    return old


def test_a_moved_folder_keeps_its_order_best_and_other_fields(folder, run, imported, monkeypatch):
    monkeypatch.chdir(folder.parent)
    folder.rename("moved")
    latest = imported("moved")
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(run)] == [9, 10, 11]
    assert (latest["epoch"], latest["top1"], latest["optimizer"]["dfdx"].tolist()) == (11, 23.5, [11, 11])
    assert cloudckpt.load(run, "best")["optimizer"]["dfdx"].tolist() == [10, 10]


def test_latest_alone_brings_the_files_that_it_names(folder, run, imported):
    assert imported(folder / "latest.t7").keys() == {"epoch", "top1", "model", "optimizer"}
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(run)] == [11]


def test_each_missing_or_broken_part_of_a_folder_is_named(folder, run):
    (folder / "model_11.t7").unlink()
    (folder / "optimState_10.t7").write_bytes((folder / "optimState_10.t7").read_bytes()[:-1])
    result = import_checkpoints(folder, run)
    assert [item.file for item in result.imported] == ["model_9.t7", "model_10.t7"]
    assert sorted(failure.file for failure in result.failed) == [
        "model_11.t7",
        "optimState_10.t7",
        "optimState_11.t7",
    ]
