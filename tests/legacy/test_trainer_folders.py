import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.distributed.jobs import assert_same, history, launch, load, steps
from tests.legacy.test_pytorch import Toucher

pytest.importorskip("transformers")

from tests.integrations.test_transformers import BEST, During, build, crash, train

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = BEST | {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A Trainer that has never met cloudckpt. Its best is step 4 of 10."""
    trainer = build(tmp_path_factory.mktemp("output"), [], **OPTIONS)
    trainer.train()
    trainer.save_model(), trainer.save_state()
    return trainer


@pytest.fixture
def output(finished, old):
    return shutil.copytree(finished.args.output_dir, old, dirs_exist_ok=True)


def interrupt(output):
    """As if the job had died while it wrote checkpoint-8."""
    shutil.rmtree(output / "checkpoint-10")
    for path in [output / "checkpoint-8/trainer_state.json", *filter(os.path.isfile, output.iterdir())]:
        path.unlink()


def test_each_folder_is_a_checkpoint_and_the_last_has_the_final_models(finished, output, local):
    (output / "runs/today").mkdir(parents=True), (output / "runs/today/events.out").write_bytes(b"\1\0\0\0")
    (output / "newest").symlink_to("checkpoint-10")
    finished.save_model(output / "best")
    torch.save({"w": torch.ones(2)}, output / "ema_final.pt")
    assert main(["import", str(output), local.uri]) == 0
    found = [(c.step, c.metrics["eval_distance"], c.final) for c in history(local)]
    assert found == [(2, 2, False), (4, 0, False), (6, 2, False), (8, 4, False), (10, 6, True)]
    assert load(local, "best")["checkpoint"] == {
        path.name: path.read_bytes() for path in (output / "checkpoint-4").iterdir()
    }
    assert_same(load(local)["best/model"], load(local)["model"])
    assert_same(load(local)["ema_final.pt"], {"w": torch.ones(2)})
    model = type(finished.model)(finished.model.config)
    cloudckpt.Checkpointer(local.uri).restore({"model": model})
    assert_same(model.state_dict(), finished.model.state_dict())
    assert main(["export", local.uri, f"{output.parent}/exported/", "--weights-only"]) == 0
    assert (output.parent / "exported/model.safetensors").exists()
    (output / "ema_final.pt").rename(output / "ema_12.pt")
    again = import_checkpoints(output, local.uri)
    assert (len(again.skipped), [failure.file for failure in again.failed]) == (5, ["ema_12.pt"])
    assert_same(train(local, During(11, crash), **OPTIONS).model.state_dict(), finished.model.state_dict())


@pytest.mark.parametrize("named", ["", "/checkpoint-6"])
def test_a_trainer_carries_on_exactly_and_ends_with_the_old_best(finished, output, s3, local, named):
    interrupt(output)
    for path in filter(os.path.isfile, output.rglob("*")):
        s3.put(str(path.relative_to(output)), path.read_bytes())
    result = import_checkpoints(s3.uri + named, local.uri, source_storage_options=s3.options)
    assert [failure.file for failure in result.failed] == ([] if named else ["checkpoint-8"])
    assert steps(local) == ([6] if named else [2, 4, 6])
    resumed = train(local, During(6, crash), **OPTIONS)
    assert_same(resumed.model.state_dict(), finished.model.state_dict())
    last = Path(finished.args.output_dir, "checkpoint-10/model.safetensors")
    assert load(local)["checkpoint"]["model.safetensors"] == last.read_bytes()


def test_a_best_that_is_gone_is_a_warning(output, imported, caplog):
    shutil.rmtree(output / "checkpoint-4")
    assert imported(output / "checkpoint-6")["best_step"] is None
    assert "names checkpoint-4 as its best" in caplog.text


def test_a_copy_of_a_folder_with_other_weights_is_not_taken_for_the_same(output, run):
    shutil.copytree(output / "checkpoint-2", output / "tuned")
    shutil.copy(output / "model.safetensors", output / "tuned")
    assert [failure.file for failure in import_checkpoints(output, run).failed] == ["tuned"]


def test_no_code_runs_from_the_pickles_of_a_trainer(output, imported, tmp_path):
    names = ["optimizer.pt", "rng_state.pth", "training_args.bin", "../training_args.bin", "../extra.pt"]
    for name in names:
        torch.save({"w": torch.ones(2), "hook": Toucher(tmp_path / "ran")}, output / "checkpoint-10" / name)
    assert imported(output)["extra.pt"]["hook"] is None
    assert not (tmp_path / "ran").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-30])


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("trainer_state.json", os.unlink, "did not finish"),
        ("trainer_state.json", cut, "truncated"),
        ("trainer_state.json", lambda path: path.write_text(json.dumps({"global_step": -1})), "no step"),
        ("model.safetensors", os.unlink, "no model"),
        ("model.safetensors", cut, "In model.safetensors: The file is truncated"),
        ("optimizer.pt", cut, "In optimizer.pt: The file is truncated"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(output, refused, name, damage, cause):
    damage(output / "checkpoint-6" / name)
    assert cause in refused(output / "checkpoint-6")


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
def test_a_model_with_tied_weights_restores_strictly(finished, old, run, imported, shard_size):
    finished.model.save_pretrained(old, max_shard_size=shard_size)
    finished.state.save_to_json(old / "trainer_state.json")
    assert "lm_head.weight" not in imported(old)["model"]
    model = type(finished.model)(finished.model.config)
    assert cloudckpt.Checkpointer(run).restore({"model": model}).step == 10
    assert_same(model.state_dict(), finished.model.state_dict())


def two_ranks(rank, output, location):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the group exists
    options = {"per_device_train_batch_size": 1, "ddp_backend": "gloo", "max_steps": 6, "save_steps": 3}
    unbroken = build(output, [During(1, lambda: torch.manual_seed(rank))], **options)
    unbroken.train()
    if rank == 0:
        assert not import_checkpoints(output / "checkpoint-3", location.uri).failed
    torch.distributed.barrier()
    assert_same(train(location, During(3, crash), **options).model.state_dict(), unbroken.model.state_dict())


def test_two_ranks_carry_on_exactly(old, local):
    launch(2, two_ranks, old, local)
    assert steps(local) == [3, 6]
