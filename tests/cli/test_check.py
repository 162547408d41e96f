import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.run

import cloudckpt
from cloudckpt._tools.check.dataflow import classify_accumulators

SERVER = Path(__file__).with_name("job_server.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
PROLOGUE = """
import copy, os, time
from pathlib import Path
import torch
from torch.utils.data import DataLoader
import cloudckpt

torch.manual_seed(0)
loader = DataLoader(torch.randn(20, 4), batch_size=2, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
state = {"model": model, "optimizer": optimizer}

def train_step(batch=None, scale=1):
    loss = scale * model(torch.randn(2, 4) if batch is None else batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


@pytest.fixture(scope="module")
def python_command():
    """Yield the command that stands for `python`."""
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        address = f"{directory}/socket"
        with subprocess.Popen([sys.executable, SERVER, address], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield sys.executable, "-S", SERVER, address
            finally:
                server.kill()


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, tmp_path_factory, monkeypatch):
    """Work in `tmp_path`, and require that a check leaves no temporary directory."""
    directory = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.chdir(tmp_path)
    yield directory
    assert not list(directory.glob("cloudckpt-*"))


@pytest.fixture
def check(cli, python_command):
    """Check `PROLOGUE` and `script`, and require the exit status."""

    def run_check(script, *options, status):
        Path("train.py").write_text(PROLOGUE + textwrap.dedent(script))
        return cli("check", *options, "--", *python_command, "train.py", status=status)

    return run_check


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".py"}


def get_names(differences, source):
    return {"/".join(item["path"]) for item in differences if item["source"] == source}


def test_an_exact_job_passes_across_an_epoch_boundary_and_changes_no_real_file(check, monkeypatch):
    Path("notes").mkdir()
    Path("notes/plan.txt").write_text("stored in another run")
    with cloudckpt.Checkpointer("pretrained") as ckpt:
        ckpt.save(1, {"scale": torch.tensor(2.0), "notes": cloudckpt.Folder("notes")})
    with cloudckpt.Checkpointer("run", backup="backup") as ckpt:
        ckpt.save(500, {"unrelated": 1}, final=True)
    Path("notes/plan.txt").write_text("edited since")
    Path("config.yaml").write_text("checkpoint: {uri: run, keep_last: 1, every: 2}")
    monkeypatch.setenv("CLOUDCKPT_BACKUP", "backup")
    expected_files = read_files()
    script = """
        assert cloudckpt.load("pretrained")["scale"] == 2
        state |= {"scale": torch.tensor(0.0), "notes": cloudckpt.Folder("notes")}
        cloudckpt.Checkpointer("pretrained").restore(state, only=["scale", "notes"])
        assert state["scale"] == 2
        state |= {"saved_at": time.time(), "history": []}
        running_loss = 0
        ckpt, exports = cloudckpt.Checkpointer.from_config("config.yaml"), cloudckpt.Checkpointer("exports")
        try:
            for epoch, batches in ckpt.epochs(state, loader, 100):
                for batch in batches:
                    running_loss += train_step(batch, state["scale"])
                    state["saved_at"] = time.time()
                state["history"].append({"epoch_ended_at": time.time()})
                exports.save(epoch + 1, {"model": model})
                cloudckpt.tag("exports", "latest", f"epoch-{epoch}")
        finally:
            torch.save(model.state_dict(), "final.pt")
    """
    result = check(script, "--json", status=0)
    report = result.json
    assert (report["verdict"], report["preemptions"], report["crosses_epoch"]) == ("exact", [5, 10], True)
    assert report["steps"] == list(range(1, 13))
    assert {"saved_at", "history/0/epoch_ended_at"} <= set(report["ignored"])
    assert get_names(report["unsaved_variables"], "variable") == {"running_loss"}
    assert result.err.count("Launch ") == report["launches"]
    assert read_files() == expected_files


@pytest.mark.parametrize(("last_statement", "status"), [("pass", 0), ("1 / 0", 4)], ids=["exact", "failed"])
def test_files_that_the_script_overwrites_or_removes_are_restored(check, last_statement, status):
    Path("exports").mkdir()
    for name in (
        "model.pt",
        "model.safetensors",
        "opened",
        "replaced",
        "renamed",
        "removed",
        "exports/old",
        "log",
    ):
        Path(name).write_text(f"original {name}")
    expected_files = read_files()
    script = f"""
        import shutil
        from safetensors.torch import save_file
        from torch import save
        for step in cloudckpt.Checkpointer("run").loop(state, 100):
            train_step()
            save(model.state_dict(), "model.pt")
            save_file(model.state_dict(), "model.safetensors")
            for name in ("opened", "partial", "new"):
                Path(name).write_text(str(step))
            os.replace("partial", "replaced")
            if os.path.exists("removed"):
                os.rename("renamed", "removed")
                os.remove("removed")
                shutil.rmtree("exports")
            with open("log", "a") as log:
                log.write(", appended")
            {last_statement}
    """
    check(script, "--steps", 2, status=status)
    files = read_files()
    assert files.pop(Path("log")).startswith(expected_files.pop(Path("log")) + b", appended")
    assert files.pop(Path("new")) and files == expected_files


def test_files_that_are_overwritten_before_any_checkpointer_are_restored(cli, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('customized')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name in ("log", "model.pt", "model.safetensors"):
        Path(name).write_text(f"original {name}")
    expected_files = read_files()
    script = """
        open("log", "w").close()
        from torch import ones, save
        save(ones(1), "model.pt")
        from safetensors.torch import save_file
        save_file({"weight": ones(1)}, "model.safetensors")
        import pickle
        assert pickle.loads(pickle.dumps(save)) is save
        print("overwritten")
    """
    report = cli("check", "--json", "--", sys.executable, "-c", textwrap.dedent(script), status=4).json
    assert report["output"] == ["customized", "overwritten"] and not report["overwritten"]
    assert read_files() == expected_files


def test_files_that_another_program_overwrites_are_listed_and_the_check_passes(check):
    for name in ("appended", "longer", "removed", "touched", "edited"):
        Path(name).write_text("original" * (1000 if name == "edited" else 1))
    Path("latest").symlink_to("longer")
    script = """
        os.system("echo new >>appended; echo longer than before >longer; rm -f removed; touch touched")
        os.system("echo new 1<>edited")
        for step in cloudckpt.Checkpointer("run").loop(state, 100):
            train_step()
    """
    output = check(script, "--steps", 2, status=0).out
    expected_paths = ", ".join(map(os.path.abspath, ["edited", "longer", "removed"]))
    assert "The resume is exact." in output and f"not restored: {expected_paths}. " in output
    assert "\nOverwritten or removed" in output


def test_a_package_that_the_command_upgrades_is_not_restored(cli):
    path = Path(".venv/site-packages/version.py")
    path.parent.mkdir(parents=True)
    path.write_text("1")
    cli("check", "--", sys.executable, "-c", f"open('{path}', 'w').write('2')", status=4)
    assert path.read_text() == "2"


def test_a_job_starts_from_its_init_from(check):
    with cloudckpt.Checkpointer("pretrained") as ckpt:
        ckpt.save(50, {"count": 7})
    expected_files = read_files()
    script = """
        state = {"count": None}
        for step in cloudckpt.Checkpointer("run", init_from="pretrained").loop(state):
            state["count"] += 1
    """
    assert check(script, "--steps", 2, "--json", status=0).json["steps"] == [51, 52]
    assert read_files() == expected_files


def test_a_local_variable_that_affects_training_is_named(check):
    script = """
        def main():
            warmup_count = 0
            for step in cloudckpt.Checkpointer("run").loop(state, 100):
                warmup_count += 1
                train_step(scale=warmup_count)
        main()
    """
    output = check(script, status=1).out
    assert "The resume differs at step 4, after a preemption at step 3." in output
    assert "model/0.weight" in output and "reset by a relaunch: `warmup_count`." in output
    assert ["variable", "warmup_count", "4", "1"] in [line.split() for line in output.splitlines()]


@pytest.mark.parametrize(
    ("setup", "statement", "expected_cause"),
    [
        (
            "model = copy.deepcopy(model); optimizer = torch.optim.SGD(model.parameters(), 0.1)",
            "train_step()",
            "not restored: `model`, `optimizer`.",
        ),
        ("optimizer = torch.optim.AdamW(model.parameters())", "train_step()", "not restored: `optimizer`."),
        ("best = state['best'] = 99.0", "best = min(best, train_step(), -step)", "not restored: `best`."),
        ("total = state['total'] = 0", "state['total'] = total = total + train_step()", "read back: `total`"),
        (
            "ema = torch.zeros(4, 4)",
            "train_step(); ema = 0.9 * ema + model[0].weight.detach()",
            "relaunch: `ema`",
        ),
        ("batches = iter(torch.randn(20, 2, 4))", "train_step(next(batches))", "cloudckpt.Batches(loader)"),
        (
            "bad_count = 0",
            "train_step(); bad_count += 1\n    if bad_count > 50: break",
            "relaunch: `bad_count`",
        ),
        ("count = 0", "train_step(); count += 1; state['log'] = [time.time(), count]", "relaunch: `count`"),
        (
            "buffer, next_batch = torch.zeros(2, 4), torch.randn(2, 4)",
            "buffer[:] = next_batch; next_batch = torch.randn(2, 4); train_step(buffer)",
            "relaunch: `next_batch`.",
        ),
    ],
    ids=[
        "copied_model",
        "new_optimizer",
        "number",
        "not_read_back",
        "average",
        "iterator",
        "early_stopping",
        "beside_a_time",
        "copied_into_a_buffer",
    ],
)
def test_a_value_that_the_state_does_not_hold_fails(check, setup, statement, expected_cause):
    script = f"{setup}\nfor step in cloudckpt.Checkpointer('run').loop(state, 100):\n    {statement}"
    report = check(script, "--steps", 4, "--json", status=1).json
    assert report["verdict"] == "differs" and report["step"] == 2
    assert expected_cause in report["cause"]


LATE_UPDATE_SCRIPT = """
    scale = 1.0
    for step in cloudckpt.Checkpointer("run").loop(state, 100):
        train_step(scale=scale)
        if step == 5:
            scale /= 4
"""


@pytest.mark.parametrize("step_count", [6, 8], ids=["in_the_last_step", "after_the_first_preemption"])
def test_a_late_change_of_a_variable_that_controls_training_fails(check, step_count):
    report = check(LATE_UPDATE_SCRIPT, "--steps", step_count, "--json", status=1).json
    assert report["preemptions"] == [3, 6] and "relaunch: `scale`" in report["cause"]


def test_a_variable_that_controls_training_and_has_not_changed_is_named_as_untested(check):
    output = check(LATE_UPDATE_SCRIPT, "--steps", 2, status=0).out
    assert "Not tested: scale." in output and "To test it, pass --steps N" in output


@pytest.mark.parametrize(
    ("script", "expected_names"),
    [
        (
            """
            def train(steps):
                memory, total = torch.zeros(2, 4), 0
                for step in steps:
                    batch = memory + 1
                    memory = model(batch).detach()
                    total += train_step(batch)
            train(cloudckpt.Checkpointer("run").loop(state, 100))
            """,
            "`memory`",
        ),
        (
            """
            rollout, position, frame_count = torch.zeros(6, 4), torch.zeros(4), 0
            for step in cloudckpt.Checkpointer("run").loop(state, 100):
                for index in range(6):
                    frame_count += 1
                    rollout[index] = position = position + 1
                total = torch.zeros(6, 4)
                for _ in range(2):
                    total = total + rollout
                print(frame_count)
                train_step(total)
            """,
            "`position`",
        ),
        (
            """
            replay = torch.zeros(6, 4)
            for step in cloudckpt.Checkpointer("run").loop(state, 100):
                replay[step % 6] = torch.randn(4)
                train_step(replay)
            """,
            "`replay`",
        ),
        (
            """
            def train_on_global():
                train_step(noise)
            noise, count = torch.randn(2, 4), 0
            for step in cloudckpt.Checkpointer("run").loop(state, 100):
                train_on_global()
                noise = torch.randn(2, 4)
                count += 1
            """,
            "`noise`",
        ),
    ],
    ids=["local_of_the_loop", "refilled_buffer", "ring_buffer", "read_and_replaced"],
)
def test_the_cause_names_only_what_carries_a_value_into_a_step(check, script, expected_names):
    assert f"relaunch: {expected_names}. " in check(script, "--steps", 4, "--json", status=1).json["cause"]


@pytest.mark.parametrize(
    ("save_call", "scale", "status"),
    [
        ("save(**options)", "1", 0),
        ("save(**options)", "count", 1),
        ("async_save(**options).result()", "1", 0),
    ],
    ids=["exact", "differs", "background"],
)
def test_a_job_that_saves_through_dcp_is_compared(check, save_call, scale, status):
    script = f"""
        import torch.distributed.checkpoint as dcp
        from cloudckpt.integrations.dcp import StorageReader, StorageWriter
        ckpt, count = cloudckpt.Checkpointer("run"), 0
        optimizer, reader = torch.optim.SGD(model.parameters(), 0.1), StorageReader(ckpt)
        if reader.checkpoint:
            dcp.load({{"model": model}}, storage_reader=reader)
        for step in range(reader.checkpoint.step if reader.checkpoint else 0, 100):
            torch.manual_seed(step)
            count += 1
            train_step(scale={scale})
            options = dict(state_dict={{"model": model}}, storage_writer=StorageWriter(ckpt, step + 1))
            dcp.{save_call}
    """
    report = check(script, "--json", status=status).json
    assert get_names(report["differences"], "state") == (
        {"model/0.weight", "model/0.bias"} if status else set()
    )
    assert report["preemptions"] == [1] and os.listdir() == ["train.py"]


def test_a_relaunch_that_is_refused_fails_with_its_error(check):
    script = """
        batches = iter(loader)
        for step in cloudckpt.Checkpointer("run").loop(state, 100):
            train_step(next(batches))
    """
    report = check(script, "--steps", 4, "--json", status=1).json
    assert report["verdict"] == "differs"
    assert "The position of `batches` is not in the state" in str(report)


def test_an_ordinary_script_passes(check):
    script = """
        import logging, random
        from tqdm import tqdm

        class Meter:
            total = count = 0
            def update(self, value):
                self.total += value
                self.count += 1

        class NoisyDataset(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                return self.tensors[0][index] + torch.rand(4)

        def evaluate():
            model.eval()
            with torch.no_grad():
                return sum(model(batch).square().sum().item() for batch in DataLoader(torch.ones(4, 4)))

        logging.basicConfig(level=logging.INFO)
        dataset = NoisyDataset(torch.randn(12, 4))
        loader = DataLoader(dataset, 2, shuffle=True, num_workers=2, multiprocessing_context="fork")
        scheduler = state["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        state["best"] = validation_loss = float("inf")
        ckpt, meter, running_loss, batch_count = cloudckpt.Checkpointer("run"), Meter(), 0, 0
        logged_at, loss_sums = time.time(), torch.zeros(2)
        for epoch, batches in ckpt.epochs(state, loader, 100):
            model.train()
            totals = torch.zeros(4)
            for index, batch in enumerate(progress := tqdm(batches)):
                loss = train_step(batch)
                meter.update(loss)
                totals += batch.sum(0)
                running_loss += loss
                loss_sums += loss
                batch_count += 1
                progress.set_postfix(loss=meter.total / meter.count, validation_loss=validation_loss)
                if batch_count % 4 == 0:
                    mean_loss = running_loss / 4
                    logging.info("loss %f in %f s, %f", mean_loss, time.time() - logged_at, random.random())
                    running_loss, logged_at = 0, time.time()
            validation_loss = evaluate()
            scheduler.step(validation_loss)
            if validation_loss < state["best"]:
                state["best"] = validation_loss
            ckpt.report(validation_loss=validation_loss)
    """
    report = check(script, "--json", status=0).json
    assert report["crosses_epoch"] and not report["ignored"]
    assert {"running_loss", "meter/count"} <= get_names(report["unsaved_variables"], "variable")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if loss < best:\n  best = loss\n  torch.save(model, path)", {"best"}),
        ("n += 1\nif n > 1000:\n  print(n)\n  scale = 0.1\ntrain(scale)", {"n"}),
        ("n = n + 1\ndef get_rate(): return n // 1000\ngroup['lr'] = get_rate()", {"n"}),
        ("n += 1\n(log_probability * n).backward()", {"n"}),
        ("self.n += 1\nif self.n % 500 == 0: self.target.load_state_dict(weights)", {".n"}),
        ("def train():\n  total += loss\n  return total\ntrain()\nprint(train())", set()),
        ("self.sum += value\nloss.sum().backward()\nwriter.add_scalar('loss', meter.sum)", set()),
        ("total += loss\nckpt.save(step, state, metrics={'loss': total})", set()),
    ],
)
def test_a_variable_controls_training_unless_it_is_only_logged(source, expected):
    Path("train.py").write_text(source)
    accumulators = classify_accumulators(["train.py", "<string>"])
    assert accumulators and {name for name, has_effect in accumulators.items() if has_effect} == expected


def test_no_string_is_printed(check):
    script = """
        token = ""
        for step in cloudckpt.Checkpointer("run").loop(state, 100):
            train_step()
            token += "hunter2"
            state |= {"token": token, "login": ["user", token], "path": Path(token)}
    """
    result = check(script, "--steps", 2, status=1)
    assert "login/1" in result.out and "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    ("statement", "expected_step", "expected_cause", "expected_name"),
    [
        (
            "import random; train_step(scale=random.random())",
            1,
            "random.seed(0)",
            "optimizer/state/0/exp_avg",
        ),
        (
            "train_step(scale=1 + (step > 4) * time.time() % 1)",
            6,
            "uses the time",
            "optimizer/state/0/exp_avg",
        ),
        ("import random; train_step(); state['score'] = random.random()", 1, "random.seed(0)", "score"),
    ],
    ids=["unseeded", "only_after_the_preemption", "unseeded_number"],
)
def test_a_job_that_differs_from_itself_has_its_own_status(
    check, statement, expected_step, expected_cause, expected_name
):
    script = f"for step in cloudckpt.Checkpointer('run').loop(state, 100):\n    {statement}"
    report = check(script, "--json", status=5).json
    assert (report["verdict"], report["step"]) == ("nondeterministic", expected_step)
    assert expected_cause in report["cause"]
    assert expected_name in get_names(report["differences"], "state")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("train_step()", "If it submitted a job, cancel that now"),
        ("for step in cloudckpt.Checkpointer('run').loop(state, 0): pass", "before a second step"),
        ("for step in cloudckpt.Checkpointer('run').loop(state, 9): pass", "nothing was tested"),
        (
            "for step in cloudckpt.Checkpointer('run').loop(state, 9): train_step(scale=1 / (4 - step))",
            "| ZeroDiv",
        ),
        ("cloudckpt.remove('other', force=True)", "refused a write"),
    ],
    ids=["no_checkpointer", "no_step", "no_training", "exception", "write_to_another_run"],
)
def test_a_check_that_compares_nothing_does_not_pass(check, script, expected):
    with cloudckpt.Checkpointer("other") as ckpt:
        ckpt.save(1, {"value": 1})
    expected_files = read_files()
    assert expected in check(script, status=4).out
    assert read_files() == expected_files


@pytest.mark.parametrize(
    "script",
    [
        """
        ckpt = cloudckpt.Checkpointer("run")
        restored = ckpt.restore(state)
        for step in range(restored.step if restored else 0, 100):
            train_step()
            if step % 5 == 4:
                ckpt.save_async(step + 1, state)
        """,
        """
        from cloudckpt import compat
        name = compat.get_last_checkpoint_file_name("run")
        for epoch in range(compat.load_checkpoint(name, model, optimizer)[0] if name else 0, 100):
            torch.manual_seed(epoch)
            train_step()
            compat.save_checkpoint("run", epoch, epoch + 1, model, optimizer, backup="backup")
        """,
        """
        ckpt = cloudckpt.Checkpointer("run")
        restored = ckpt.restore(state)
        with ckpt.preemption() as preemption:
            for step in range(restored.step if restored else 0, 100):
                train_step()
                ckpt.save(step + 1, state)
                preemption.check(step + 1, state)
        """,
        """
        for step in cloudckpt.Checkpointer("run").loop(state):
            if step == 4:
                break
            train_step()
        """,
        "for step in cloudckpt.Checkpointer('s3://bucket/run').loop(state, 2): train_step()",
    ],
    ids=["save", "compat", "preemption", "break", "finished"],
)
def test_other_loops_pass_in_three_launches_and_their_export_never_runs(check, script):
    script = textwrap.dedent(script) + "\ntorch.save(model.state_dict(), 'final.pt')"
    assert check(script, "--json", status=0).json["launches"] == 3
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("ckpt = cloudckpt.Checkpointer(f'run-{time.time()}')", "did not resume"),
        ("ckpt = cloudckpt.Checkpointer('run'); state[str(ckpt.restore({}, only=[]))[:4]] = model", "failed"),
        (
            "import signal; ckpt = cloudckpt.Checkpointer('run')\n"
            "model.register_forward_hook(lambda *_: print(signal.signal(signal.SIGTERM, signal.SIG_DFL)))",
            "at its preemption at step 3, unsaved",
        ),
    ],
    ids=["new_uri", "mismatch", "own_signal_handler"],
)
def test_a_relaunch_that_does_not_continue_fails(check, setup, expected):
    assert expected in check(f"{setup}\nfor step in ckpt.loop(state, 100): train_step()", status=1).out


def test_a_wrong_command_line_is_status_2(cli):
    assert "Cannot run 'no-such-program'" in cli("check", "--", "no-such-program", status=2).err
    assert "--steps" in cli("check", "--steps", 1, "--", "true", status=2).err
    assert "Missing argument" in cli("check", status=2).err


@pytest.mark.parametrize(
    ("command", "expected_program"),
    [
        (["./bin/docker", "run", "image"], "docker"),
        (["env", "-i", "bin/docker"], "env -i"),
        (["sh", "-c", "cd . && docker run image"], "docker"),
        (
            [
                "sh",
                "-c",
                'env -i $0 -c \'import time; time.sleep(60); open("started", "w")\'',
                sys.executable,
            ],
            "python",
        ),
    ],
    ids=["docker", "env", "docker_in_a_script", "env_in_a_script"],
)
def test_a_command_that_drops_the_environment_is_refused(cli, command, expected_program, monkeypatch):
    Path("bin").mkdir()
    Path("bin/docker").write_text("#!/bin/sh\n: >started")
    Path("bin/docker").chmod(0o700)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    error = cli("check", "--", *command, status=2).err
    assert f"starts `{expected_program}" in error and "inside that environment" in error
    assert not Path("started").exists()


def test_ctrl_c_leaves_no_process_or_file_and_torch_is_not_imported(temporary_directory):
    job = "import subprocess; subprocess.run('touch started; sleep 600', shell=True, start_new_session=True)"
    program = (
        "import signal, sys; from cloudckpt._cli import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"status = main(['check', '--', sys.executable, '-c', {job!r}])\n"
        "sys.exit('torch' in sys.modules or status)"
    )
    environment = {**os.environ, "TMPDIR": str(temporary_directory)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as command:
        while not Path("started").exists() and command.poll() is None:
            time.sleep(0.02)
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130 and len(descendants) >= 2
    assert not [p for p in descendants if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert not os.listdir(temporary_directory)


def test_under_torchrun_a_fault_on_one_rank_is_found(cli, python_command, temporary_directory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setenv("PRELOAD_MODULE", "torch.distributed.run")
    script = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        count = 0
        for step in cloudckpt.Checkpointer("run").loop(state, 100):
            count += torch.distributed.get_rank()
            train_step(scale=1 + count)
    """
    Path("train.py").write_text(PROLOGUE + textwrap.dedent(script))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = "--nproc-per-node=2", "--max-restarts=3", "--master-addr=127.0.0.1", f"--master-port={port}"
    torchrun = (
        *python_command,
        torch.distributed.run.__file__,
        *options,
        "--local-addr=127.0.0.1",
        "--no-python",
    )
    report = cli("check", "--json", "--", *torchrun, *python_command, "train.py", status=1).json
    variables = [
        (item["path"], item["rank"]) for item in report["differences"] if item["source"] == "variable"
    ]
    assert (report["step"], variables) == (4, [(["count"], 1)])
    assert not list(temporary_directory.glob("torchelastic*"))
    assert os.listdir() == ["train.py"]


def test_the_lightning_example_passes(cli, python_command, monkeypatch):
    monkeypatch.setenv("PRELOAD_MODULE", "cloudckpt.integrations.lightning")
    report = cli("check", "--json", "--", *python_command, EXAMPLES / "lightning_trainer.py").json
    assert report["preemptions"] == [7, 16] and report["crosses_epoch"]
    assert not read_files()


def test_the_trainer_of_transformers_is_compared_and_keeps_its_output_directory(
    cli, python_command, monkeypatch
):
    script = """
        import sys
        from transformers import Trainer, TrainingArguments
        from cloudckpt.integrations.transformers import CloudCheckpoint, resume

        class Regressor(torch.nn.Linear):
            call_count = 0
            def forward(self, x):
                self.call_count += int(sys.argv[1])
                return {"loss": super().forward(x).square().mean() * (1 + self.call_count)}

        model, dataset = Regressor(4, 1), [{"x": x} for x in torch.randn(32, 4)]
        arguments = TrainingArguments("output", max_steps=100, save_total_limit=1, use_cpu=True)
        callbacks = [CloudCheckpoint(cloudckpt.Checkpointer("run"))]
        trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=callbacks)
        with resume(trainer) as directory:
            trainer.train(resume_from_checkpoint=directory)
        trainer.save_model()
    """
    Path("train.py").write_text(PROLOGUE + textwrap.dedent(script))
    Path("output/checkpoint-2").mkdir(parents=True)
    Path("output/checkpoint-2/model.safetensors").write_text("from the real job")
    expected_files = read_files()
    monkeypatch.setenv("PRELOAD_MODULE", "cloudckpt.integrations.transformers")
    command = "--", *python_command, "train.py"
    assert cli("check", "--json", *command, 0).json["crosses_epoch"]
    assert "`model.call_count`" in cli("check", "--steps", 3, *command, 1, status=1).out
    assert read_files() == expected_files
