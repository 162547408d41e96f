import json
import sys
from argparse import Namespace

import pytest
from omegaconf import OmegaConf

from cloudckpt import Checkpointer, ConfigError, Tuning, checkpoints

SETTINGS = {"uri": "run", "every": 2, "keep_last": 3}
YAML = "model: !include other.yaml\ncheckpoint:\n  uri: run  # here\n  every: 2\n  keep_last: 3\n"
TOML = 'lr = 0.1\n[checkpoint]\nuri = "run"\nevery = 2\nkeep_last = 3\n'
JSON = json.dumps({"lr": 0.1, "checkpoint": SETTINGS}, indent=2)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept(config, uri="run"):
    """The steps that are left after training for nine."""
    with Checkpointer.from_config(config) as ckpt:
        list(ckpt.loop({}, 9))
    return [checkpoint.step for checkpoint in checkpoints(uri)]


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    "config",
    [
        SETTINGS,
        {"lr": 0.1, "checkpoint": SETTINGS},
        {"URI": " run/ ", "every": "2", "keep-last": " 3 ", "backup": "None", "keep_within": None},
        OmegaConf.create({"out": "run", "lr": "???", "checkpoint": SETTINGS | {"uri": "${out}"}}),
        {(0, 1): "a", (1, 0): "b", "checkpoint": SETTINGS},
        Namespace(lr=0.1, backup=None, **SETTINGS),
        Namespace(lr=0.1, checkpoint=Namespace(**SETTINGS)),
        Namespace(checkpoint="bert-base-uncased", **SETTINGS),
        Namespace(checkpoint=None, **SETTINGS),
    ],
)
def test_mappings_and_namespaces(config):
    assert kept(config) == [6, 8, 9]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.TOML", TOML), ("c.json", JSON)])
def test_files_as_editors_save_them(tmp_path, name, text, encoding, newline):
    assert kept(write(tmp_path / name, text.replace("\n", newline), encoding)) == [6, 8, 9]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("c.yaml", YAML), ("c.json", JSON)], ids=["yaml", "json"])
def test_yaml_and_json_may_be_utf16(tmp_path, name, text, encoding):
    text = "\ufeff" + text.replace("run", "läuft").replace("\n", "\r\n")
    assert kept(write(tmp_path / name, text, encoding), "läuft") == [6, 8, 9]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("c.toml", TOML, "utf-16"),
        ("c.toml", TOML, "cp1252"),
        ("c.json", JSON, "cp1252"),
        ("c.yaml", YAML, "cp1252"),
        ("c.yaml", YAML, "utf-32"),
    ],
)
def test_an_encoding_that_the_format_forbids_is_named(tmp_path, name, text, encoding):
    with pytest.raises(ConfigError, match=f"{name}.*Save it as UTF-8"):
        Checkpointer.from_config(write(tmp_path / name, text.replace("run", "läuft"), encoding))


def test_a_bare_yaml_file_has_no_octal_numbers(tmp_path):
    write(tmp_path / "c.yml", "uri: run\nevery: 010\nresume: none\n")
    assert kept("c.yml") == [9]


def test_yaml_metadata_keeps_numbers_and_text(tmp_path):
    write(tmp_path / "c.yml", "uri: run\nmetadata: {seed: 3, 7: -1, sha: 0123456, day: 2026-01-02, at: 1:30}")
    kept("c.yml")
    assert checkpoints("run")[0].metadata == {
        "seed": 3,
        "7": -1,
        "sha": "0123456",
        "day": "2026-01-02",
        "at": "1:30",
    }


def test_toml_metadata_keeps_dates_as_text(tmp_path):
    kept(write(tmp_path / "c.toml", 'uri = "run"\nmetadata = {day = 2026-01-02, at = 01:30:00}'))
    assert checkpoints("run")[0].metadata == {"day": "2026-01-02", "at": "01:30:00"}


def test_a_huge_duration_means_never():
    never = dict.fromkeys(["retry_for", "outage_limit", "backup_wait", "grace_period", "reuse_for"], 1e30)
    config = {"uri": "run", "backup": "b", "every": 4, "keep_within": "9" * 400 + "d", "tuning": never}
    assert kept(config, "b") == [4, 8, 9]


def test_huge_limits_count_as_the_largest_that_work():
    huge = Tuning(concurrency=10**6, request_timeout=9_999_999_999, rank_timeout=sys.maxsize)
    assert huge == Tuning(concurrency=65536, request_timeout=1e9, rank_timeout=1e9)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", '{"job": {"metadata": 1, "metadata": 2}, "metadata": 1, "metadata": 2, ' + JSON[1:]),
        ("c.yaml", "job: {metadata: 1, metadata: 2}\n" + YAML),
        ("c.yaml", "a: &a {metadata: 1}\nb: [[&b {<<: *a, metadata: 2}]]\nc: {<<: *b}\n" + YAML),
        ("c.toml", f"rates = [{'0.1, ' * 200}]\n{'a.' * 63}a = 1\n" + TOML),
    ],
    ids=["json", "yaml", "merges", "dots"],
)
def test_other_sections_are_left_to_the_script(tmp_path, name, text):
    assert kept(write(tmp_path / name, text)) == [6, 8, 9]


def test_the_environment_fills_only_what_is_unset(monkeypatch):
    monkeypatch.setenv("CLOUDCKPT_URI", "other")
    monkeypatch.setenv("CLOUDCKPT_BACKUP", " backup\n")
    assert kept({"uri": "run"}, "backup") == [9]
    assert checkpoints("other") == []
    assert kept({"uri": "", "backup": "second"}, "other") == [9]


@pytest.mark.parametrize("word", ["", " ", "none", "None", "null"])
def test_a_word_for_nothing_does_not_become_a_backup_folder(tmp_path, monkeypatch, word):
    monkeypatch.setenv("CLOUDCKPT_BACKUP", word)
    kept({"uri": "run", "backup": word})
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10 min", 600), ("1h30m", 5400), (" 1 Hour 30 mins ", 5400), ("1.5h", 5400), ("45", 45)],
)
def test_durations(text, seconds):
    assert Tuning(retry_for=text).retry_for == seconds


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"keep_lats": 3}, "'keep_lats'. Did you mean 'keep_last'"),
        ({"best_mode": "maximum"}, "'maximum'. Did you mean 'max'"),
        ({"resume": "lastest"}, "'lastest'. Did you mean 'latest'"),
        ({"every": "10 minuts"}, "'minuts'. Did you mean 'minutes'"),
        ({"uri": "s4://bucket/run"}, "'s4'. Did you mean 's3'"),
        ({"tuning": {"concurency": 4}}, "'concurency'. Did you mean 'concurrency'"),
        ({"every": "1,000"}, "every cannot be '1,000'.*whole number counts steps"),
        ({"every": "1h30"}, "every cannot be '1h30'"),
        ({"every": 0}, "every cannot be 0"),
        ({"every": 1.5}, "every cannot be 1.5"),
        ({"every": True}, "every cannot be True"),
        ({"keep_last": 0}, "keep_last cannot be 0"),
        ({"keep_every": 1e30}, "63 bits"),
        ({"keep_within": 7}, "has no unit"),
        ({"keep_last": 1, "keep-last": 2}, "in two ways"),
        ({"uri": None}, "CLOUDCKPT_URI"),
    ],
)
def test_a_wrong_setting_names_itself_and_the_nearest_valid_one(tmp_path, wrong, message):
    with pytest.raises(ConfigError, match=message):
        Checkpointer.from_config({"checkpoint": {"uri": "run"} | wrong})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "uri: a\nuri: b\n", "'uri' is set twice"),
        ("c.json", '{"uri": "a", "uri": "b"}', "'uri' is set twice"),
        ("c.yaml", "Checkpoint: {uri: a, metadata: {}, metadata: {}}", "'metadata' is set twice"),
        ("c.json", '{"checkpoint": {"uri": "a", "uri": "b"}}', "'uri' is set twice"),
        ("c.yaml", "checkpoint: {uri: a}\ncheckpoint: {uri: b}\n", "'checkpoint' is set twice"),
        ("c.yaml", "uri: a\nkey: hunter2: x\n", "line 2"),
        ("c.toml", 'uri =\xa0"hunter2"\n', "no-break space"),
        ("c.toml", 'uri = "a"\revery = 2\r', "end in CR alone"),
        ("c.yaml", "uri: a\nlr: 0.1\n", "under 'checkpoint'"),
        ("c.yaml", "checkpoint: gpt2\nkeep_last: 3\n", "as 'uri'"),
        ("c.yaml", "- a\n", "is a list"),
        ("c.yamll", "", "Did you mean '.yaml'"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause_and_is_not_quoted(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}") as raised:
        Checkpointer.from_config(write(tmp_path / name, text))
    assert "hunter2" not in str(raised.value)


def test_a_missing_file_is_an_error():
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read it"):
        Checkpointer.from_config("absent.yaml")
