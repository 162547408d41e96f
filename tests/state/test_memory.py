"""A blocking save or a restore adds a fixed buffer to peak memory, whatever the size of the state.

Only where there is room does a save add a copy of the tensors that need staging.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_extra_peak_memory_is_bounded(new_location, kind):
    location = new_location(kind)
    command = [
        sys.executable,
        "-m",
        "tests.state.peak_memory",
        "160",
        location.uri,
        json.dumps(location.options),
    ]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    location.clear()
    assert len(figures) == 11
    # A copy of the state would add 160 MiB, and one of the optimizer's in bfloat16 half as much.
    limits = {name: 128 if "transposed" in name else 48 for name in figures}
    assert {name: mib for name, mib in figures.items() if mib > limits[name]} == {}
