"""Ray Train runs the loop on another thread than the main one. Ray is optional, so this may be skipped."""

import os
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cloudckpt

# Before you allow another version, check in its source that the test's settings still disable every request
# to a metadata address. In this one, `usage_lib.py` and `accelerators/tpu.py` contain such requests.
pytestmark = pytest.mark.skipif(
    {package.version for package in distributions(name="ray")} != {"2.61.0"},
    reason="Ray 2.61.0 is not installed",
)


def train(config):
    """Rank 1 gets SIGTERM in the first launch. In the second, Ray reports that a node is being preempted."""
    import ray.train
    from ray.train.v2._internal.execution.context import get_train_context

    from tests.training.jobs import wait_until

    uri, rank = config["uri"], ray.train.get_context().get_world_rank()
    launch_count = len(cloudckpt.status(uri).launches) if Path(uri).exists() else 0
    # A file store, since torch's TCP store listens on every interface.
    store = f"file://{uri}-store-{launch_count}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    state = {"count": torch.zeros(())}
    with cloudckpt.Checkpointer(uri) as ckpt:
        for step in ckpt.loop(state, 12):
            state["count"] += 1
            if (step, rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGTERM)
                wait_until(lambda: ckpt._launch.preemption.is_requested)
            if step == 6:
                info = ray.train.PreemptionInfo(None, {"node": [0, 1]})
                get_train_context().preemption_context.preemption_info = info
            if ray.train.get_preemption_info():
                ckpt.request_preemption()


def run_driver(uri, ray_directory):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    # Without the TPU count, Ray requests metadata on a machine with TPUs.
    ray.init("local", num_cpus=2, resources={"TPU": 0}, include_dashboard=False, _temp_dir=ray_directory)
    failure_config = ray.train.FailureConfig(max_failures=1)
    trainer = DataParallelTrainer(
        train,
        train_loop_config={"uri": uri},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=ray_directory, failure_config=failure_config),
    )
    with pytest.raises(ray.train.WorkerGroupError, match="Preempted"):  # the second exceeds max_failures
        trainer.fit()


def test_preempted_workers_save_and_ray_restarts_them(tmp_path):
    # Without this file, Ray probes the clouds' metadata addresses, even if its usage statistics are off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "XDG_"))}
    environment |= {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, each worker would install packages
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this selects the loopback address
    environment["RAY_worker_niceness"] = "0"  # or a busy machine starves the workers
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as ray_directory:  # short enough for the path of a socket
        subprocess.run(
            [sys.executable, __file__, tmp_path / "run", ray_directory], env=environment, check=True
        )
    launches = [(each.first_step, each.outcome) for each in cloudckpt.status(tmp_path / "run").launches]
    assert launches == [(0, "preempted"), (4, "preempted")]
    assert cloudckpt.load(tmp_path / "run")["count"] == 8


if __name__ == "__main__":
    run_driver(*sys.argv[1:])
