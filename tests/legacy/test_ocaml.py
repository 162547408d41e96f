import pytest
import torch
from torch.testing import assert_close

import cloudckpt
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.legacy import old_files

layouts = pytest.mark.parametrize("save", [old_files.save_multi, old_files.save_multi_2019])


@layouts
def test_each_store_becomes_a_key_with_its_dots_back(old, imported, save):
    weight, count = torch.arange(6.0).view(2, 3), torch.tensor(4)
    tree = imported(
        save(old / "x.ot", {"gen:conv1.weight": weight, "gen:n": count, "disc:fc.bias": weight[0]})
    )
    assert_close(tree, {"gen": {"conv1.weight": weight, "n": count}, "disc": {"fc.bias": weight[0]}})


@layouts
def test_a_lone_store_restores_as_the_model(old, run, save):
    source, target = old_files.network(), old_files.network(seed=1)
    weights = {key: tensor for key, tensor in source.state_dict().items() if "num_batches" not in key}
    import_checkpoints(save(old / "x.ot", weights), run)
    with cloudckpt.Checkpointer(run) as checkpointer:
        checkpointer.restore({"model": target})
    assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("base", ["relgan.ot", "gan2"])
def test_a_folder_is_ordered_by_number_and_ends_with_final(old, run, base):
    def save(suffix, value):
        old_files.save_multi(old / f"{base}.{suffix}", {"w": torch.full((2,), value)})

    save(500, 1), save(1000, 2), save("tmp", 3)
    assert not import_checkpoints(old, run).failed
    save("final", 2)
    (old / f"{base}.750").touch()
    assert [failure.file for failure in import_checkpoints(old, run).failed] == [f"{base}.750"]
    assert [(c.step, c.final) for c in cloudckpt.checkpoints(run)] == [
        (500, False),
        (1000, False),
        (1001, True),
    ]
    assert import_checkpoints(old, run).imported == []
