import subprocess
import sys

import pytest

from cloudckpt._config.tuning import Tuning
from cloudckpt._errors import ConfigError
from cloudckpt.stores._registry import open_store

PLUGIN = """
from cloudckpt.stores._local import LocalStore

def open_vault(uri, options, **limits):
    return LocalStore(options["root"] + uri.removeprefix("vault:/"), {}, **limits)
"""


@pytest.mark.parametrize(("extra", "sdk"), [("s3", "boto3"), ("gcs", "google_crc32c")])
def test_a_missing_extra_gives_its_install_command(monkeypatch, extra, sdk):
    for name in list(sys.modules):
        if name.startswith((f"cloudckpt.stores._{extra}.", f"{sdk}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, sdk, None)
    with pytest.raises(ConfigError, match=rf"pip install '/path/to/cloudckpt\[{extra}\]'"):
        open_store(f"{extra}://bucket/run", None, Tuning())


def test_another_package_can_add_a_scheme(tmp_path, monkeypatch):
    (tmp_path / "vault_plugin.py").write_text(PLUGIN)
    info = tmp_path / "vault_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vault-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[cloudckpt.stores]\nvault = vault_plugin:open_vault\n")
    monkeypatch.syspath_prepend(tmp_path)
    open_store("vault://team/run", {"root": str(tmp_path)}, Tuning()).create("log/1", b"x")
    assert (tmp_path / "team/run/log/1").read_bytes() == b"x"


def test_deletes_work_while_the_interpreter_exits(gcs):
    gcs.put("data/a", b"x")
    script = f"""
import atexit
from cloudckpt._config.tuning import Tuning
from cloudckpt.stores._registry import open_store
atexit.register(open_store({gcs.uri!r}, {gcs.options!r}, Tuning()).delete, ["data/a"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert gcs.keys() == []


def test_normalizing_a_uri_imports_no_sdk():
    script = """
import sys
from cloudckpt.stores._registry import get_backend, normalize_uri
assert [get_backend(normalize_uri(uri)).extra for uri in ("s3a://b/x", "gcs://b/x")] == ["s3", "gcs"]
assert not {"boto3", "botocore", "google.auth", "requests"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
