"""Tries configs in a process whose memory and CPU time are capped.

`python -m tests.config.capped FOLDER COUNT` tries each file in the folder, and then so many seeded configs.
It prints what became of each. Anything but settings or a short ConfigError ends it with a traceback.
"""

import io
import json
import logging
import os
import resource
import sys
import tempfile
from contextlib import redirect_stderr, suppress
from dataclasses import fields
from pathlib import Path
from random import Random

import psutil
import yaml

from cloudckpt import Checkpointer, ConfigError, NotFoundError, StorageError, Tuning
from cloudckpt._cli import main as command_line

GOOD = {
    "resume": ["latest", "none", "finite"],
    "every": ["1", "10m", "auto", "2 steps"],
    "keep_last": ["1", "'2'"],
    "keep_best": ["0", "3"],
    "keep_every": ["2"],
    "keep_within": ["1h", "2d"],
    "best_metric": ["loss"],
    "best_mode": ["min", "MAX"],
    "distributed": ["yes", "false"],
    "metadata": ["{git: abc}"],
    "storage_options": ["{}"],
    "backup_storage_options": ["{}"],
    "init_from_storage_options": ["{}"],
}
BUCKET_OPTIONS = {
    "anonymous": ["true", "no"],
    "requester_pays": ["false", "'1'"],
    "endpoint_url": ["'http://127.0.0.1:9'"],
    "kms_key": ["key"],
    "storage_class": ["standard"],
    "region": ["eu-west-1"],
    "ca_bundle": ["''"],
    "checksum": ["md5"],
    "project": ["mine"],
}
TAGS = ["bool", "int", "float", "timestamp", "binary", "set", "omap", "pairs", "map", "seq", "str", "null"]
ODD = [
    *["0", "-1", "1.5", "1e30", "1.0e+30", "1e-30", ".inf", ".nan", "010", "0x_", "1:30", "1_000", "9e9w"],
    *["~", "true", "=", "<<:", "2026-13-45", "²", "٣", "x", "!include a.yaml", "!!python/name:os.getcwd"],
    *["9" * 400, "9" * 5000, "9" * 400 + "d", "0." + "0" * 400 + "1s", "1" + ":1" * 400 + ".0", "x" * 5000],
    *["''", r'"\0"', r'"\ud800"', r'"\e[2J"', r'"\U99999999"', "tag:", "tag:a/b", "*nowhere", "&a [*a]"],
    *["[]", "[1]", "{}", "{a: b}", "{[a]: b}", "{{a: b}: c}", "{<<: 1}", "&m {<<: *m}", "[" * 400],
    *[f"!!{tag} {value}" for tag in TAGS for value in ("maybe", "''", "[a]", "{a: b}")],
]


def generate(chance):
    """The name and bytes of a config. Its folders stay in the working folder, whatever else is wrong."""

    def value(good, odd=0.2):
        return chance.choice(ODD if chance.random() < odd else good)

    lines = [f"{value([key])}: {value(GOOD[key])}" for key in chance.sample(list(GOOD), chance.randint(0, 2))]
    if chance.random() < 0.5:
        lines.append(f"tuning: {{{chance.choice(fields(Tuning)).name}: {value(['1'])}}}")
    if chance.random() < 0.2:
        lines = [line for line in lines if "metadata" not in line] + [
            f"metadata: {{a: {chance.choice(ODD)}}}"
        ]
    stem, uris = "folder", ["run"]
    if chance.random() < 0.25:
        stem, uris, name = "bucket", ["s3://b/run", "gs://b/run"], chance.choice(list(BUCKET_OPTIONS))
        lines = [f"storage_options: {{{name}: {value(BUCKET_OPTIONS[name], odd=0.7)}}}"]
    lines += [f"uri: {value(uris)}", f"backup: {value(['copy', 'none'])}"]
    text, suffix = "\n".join(lines), chance.choice([".yaml", ".yaml", ".json", ".toml"])
    if suffix != ".yaml":
        try:
            settings = yaml.safe_load(text)
            pairs = [
                f"{json.dumps(key)} = {json.dumps(item).replace(': ', ' = ')}"
                for key, item in settings.items()
            ]
            text = json.dumps(settings) if suffix == ".json" else "\n".join(pairs)
        except Exception:
            pass  # YAML under another name is a config too
    data = bytearray(text.encode())
    if chance.random() < 0.1:
        data[chance.randrange(len(data))] = chance.choice(b"\0\xff\t\r\n\"'[{:,#&*!% ")
    return stem + suffix, data


def outcome(config, save=True):
    """The refusal's message, or "settings". Settings that are accepted must work, so a step is saved."""
    try:
        ckpt = Checkpointer.from_config(config)
    except ConfigError as error:
        assert len(str(error)) < 1000 and str(error).isprintable(), ascii(str(error))[:2000]
        return str(error)
    # Whether a location can be written, and has the checkpoint to resume from, is not the config's fault.
    with suppress(NotFoundError, StorageError), ckpt:
        if save:
            list(ckpt.loop({}, 1))
    return "settings"


def refuse_on_the_command_line(*arguments):
    with redirect_stderr(io.StringIO()) as printed:
        status = command_line(arguments)
    assert status == 2 and len(printed.getvalue()) < 1000, (arguments[:3], printed.getvalue()[-2000:])


def cap(seconds):
    memory = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    used = int(sum(psutil.Process().cpu_times()[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (used + seconds, used + seconds))


def main(folder, count):
    logging.disable()
    os.chdir(folder)
    os.environ["HOME"] = str(folder)
    for uri in ("warm", "s3://b", "gs://b"):  # imports all that is needed
        outcome({"uri": uri}, save=uri == "warm")
    cap(20 + count // 10)
    results = {path.name: outcome(path) for path in Path().glob("*.*")}
    for path in Path().glob("aliases*"):  # as a script passes a file that it has parsed itself
        results[f"parsed {path.name}"] = outcome(yaml.safe_load(path.read_text()))
    for path in Path().glob("aliases-uri.yaml"):
        for words in (["ls"], ["ls", "-r"], ["rm"], ["doctor"], ["copy", "to"], ["import", path.name]):
            for option in ([], ["-o", "region=a"], ["-o", "x" * 9000 + ".region=a"]):
                refuse_on_the_command_line(*words, "--config", path.name, *option)
        results["command line"] = "refused"
    for seed in range(count):
        print(seed, file=sys.stderr, flush=True)  # the last one names a crash
        os.chdir(tempfile.mkdtemp(dir=folder))
        name, data = generate(Random(seed))
        Path(name).write_bytes(data)
        results[seed] = outcome(name, save=name.startswith("folder"))  # no bucket is asked anything
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]))
