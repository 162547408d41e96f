"""Any config gives settings or a short ConfigError, within a cap on memory and CPU time."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.config.capped import GOOD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")

# Twelve levels of aliases, which spell out to 9 ** 12 values.
ALIASES = "l0: &l0 a\n" + "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(12))
MERGES = "l0: &l0 {}\n" + "".join(f"l{n + 1}: &l{n + 1} {{<<: *l{n}, k{n}: a}}\n" for n in range(1500))
REFUSED = {
    f"aliases-{key}.yaml": (f"{ALIASES}checkpoint: {{uri: run, {key}: *l12}}", "a list")
    for key in [*GOOD, "backup", "init_from", "tuning"]
} | {
    "aliases-uri.yaml": (ALIASES + "checkpoint: {uri: *l12}", "URI cannot be a list"),
    "aliases-time.yaml": (ALIASES + "checkpoint: {uri: a, tuning: {retry_for: *l12}}", "cannot be a list"),
    "aliases-note.yaml": (ALIASES + "checkpoint: {uri: a, metadata: {a: *l12}}", "metadata may take"),
    "aliases-text.yaml": (
        f"a: &a {'x' * 500_000}\ncheckpoint: {{uri: a, metadata: {{a: [{'*a, ' * 9000}]}}}}",
        "metadata may take",
    ),
    "merges.yaml": (MERGES + "checkpoint: {uri: run}", "merges more than"),
    "bool.yaml": ("uri: run\ndistributed: !!bool maybe", "no valid bool in line 2"),
    "tag.yaml": ("uri: run\nbackup: !env BACKUP", "URI cannot be a YamlTag"),
    "key.yaml": ("uri: run\n[a, b]: c", "unhashable key in line 2"),
    "deep.json": ("[" * 500_000, "nested too deeply"),
    "deep.yaml": ("[" * 500_000, "nested too deeply"),
    "brackets.yaml": ("uri: run\na: " + "[" * 33 + "]" * 33, "more than 32 open brackets in line 2"),
    "deep-block.yaml": ("- " * 500_000, "nested too deeply"),
    "value.yaml": ("a: &a '1'\nb: !!float {=: *a}", "expected a scalar node, but found mapping in line 2"),
    "digits.json": (
        '{"uri": "run", "keep_last": ' + "9" * 400 + "}",
        "keep_last cannot be a number that large",
    ),
    "digits.toml": ('uri = "run"\nresume = 0x' + "f" * 9000, "resume cannot be a number that large"),
    "digits.yaml": ("uri: run\nevery: " + "9" * 400, "every cannot be '999"),
    "timeout.yaml": ("uri: run\ntuning: {request_timeout: 1e30}", "request_timeout cannot be '1e30'"),
    "ranks.toml": ('uri = "run"\ntuning = {rank_timeout = 1e30}', "rank_timeout cannot be 1e.30"),
    "threads.yaml": ("uri: s3://b/run\ntuning: {concurrency: 1e30}", "63 bits"),
    "dots.toml": ("\n" + "a." * 500_000 + "a = 1", "more than 64 parts in line 2"),
    "dots-quoted.toml": ("a = {" + """'a' . "\\"" . """ * 80_000 + "a = 1}", "more than 64 parts"),
    "dots-table.toml": ("[[" + "a." * 500_000 + "a]]", "more than 64 parts"),
    "dots-many.toml": (
        "".join(f"k{n}.{'a.' * 62}a = 1\n" for n in range(7000)),
        "more than 100,000 dots",
    ),
    "dots-tables.toml": ("".join(f"[k{n}.{'a.' * 62}a]\n" for n in range(7000)), "more than 100,000 dots"),
    "home.json": (r'{"uri": "~\u0000"}', "mistyped URI"),
    "home-half.json": (r'{"uri": "~\ud800"}', "mistyped URI"),
    "half.json": (r'{"uri": "s3://b/\ud800"}', "not text"),
    "escapes.json": (json.dumps({"uri": "gs://b/" + "\x1b" * 4000}), "not text"),
    "aliases-flag.yaml": (
        ALIASES + "checkpoint: {uri: 'gs://b', storage_options: {anonymous: *l12}}",
        "true or",
    ),
    "aliases-region.yaml": (
        ALIASES + "checkpoint: {uri: 's3://b', storage_options: {region: *l12}}",
        "a string",
    ),
    "region.yaml": ("uri: s3://b\nstorage_options: {region: " + "x" * 9000 + "}", "at most 2048"),
    "bundle.yaml": ('uri: s3://b\nstorage_options: {ca_bundle: "~\\0"}', "one line of text"),
    "spaces.json": ('{"uri": "a' + " " * 900_000 + 'b"}', "longer than 4096"),
    "large.yaml": ("uri: run\n" + "# comment\n" * 110_000, "larger than 1 MiB"),
}
SECTION = "checkpoint: {uri: run}\n"  # five keys and values, with the mapping that holds them
# Each of these takes a good part of the cap, so each gets a process of its own.
LARGE = {
    "dense.yaml": (f"{SECTION}a: [{'0,' * 524_000}]", "more than 100,000 keys and values"),
    "full.yaml": (f"{SECTION}a: &a [{'*a,' * 99_993}]", "^settings$"),
    "overfull.yaml": (f"{SECTION}a: &a [{'*a,' * 99_994}]", "more than 100,000 keys and values"),
    "long-keys.yaml": (f"{SECTION}a: &a {'É' * 300_000}\n" + "*a : 1\n" * 40_000, "^settings$"),
    "classes.yaml": (SECTION + "names:\n" + "".join(f"- class {n}\n" for n in range(25_000)), "^settings$"),
    "weights.toml": (f"checkpoint.uri = 'run'\nweights = [{'[0.5, 1.5],' * 60_000}]", "^settings$"),
}


def attempt(folder, count=0):
    command = [sys.executable, "-m", "tests.config.capped", folder, str(count)]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    return json.loads(child.stdout)


def test_hostile_files_are_refused_with_the_cause(tmp_path):
    for name, (text, _) in REFUSED.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "endless.json").symlink_to("/dev/zero")
    (tmp_path / "elsewhere.yaml").write_text(ALIASES + "checkpoint: {uri: run}")
    results = attempt(tmp_path)
    assert results.pop("elsewhere.yaml") == "settings"
    assert "larger than 1 MiB" in results.pop("endless.json")
    assert results.pop("command line") == "refused"
    assert results.keys() > REFUSED.keys()
    for name, message in results.items():
        assert re.search(REFUSED[name.removeprefix("parsed ")][1], message), (name, message)


@pytest.mark.parametrize("name", LARGE)
def test_a_large_file_loads_or_is_refused_within_the_cap(tmp_path, name):
    text, expected = LARGE[name]
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert re.search(expected, attempt(tmp_path)[name])


def test_any_config_gives_settings_that_work_or_a_config_error(tmp_path):
    results = list(attempt(tmp_path, 600).values())
    assert 100 < results.count("settings") < 500
