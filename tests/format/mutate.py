"""Reads a run after each of many seeded changes, under a memory cap. Prints the count of each outcome.

python -m tests.format.mutate RUN SEED COUNT
"""

import copy
import json
import logging
import random
import resource
import shutil
import sys
import warnings
from collections import Counter
from pathlib import Path

import psutil
import xxhash

import cloudckpt
from tests.format import reader
from tests.format.v1_values import blank

ONE_THREAD = cloudckpt.Tuning(concurrency=1, retry_for=0)
NUMBERS = [0, 1, -1, 2, 65, 2**24, 2**31, 2**40, 2**62, 2**63 - 1, 2**63, 10**30, 0.5, 1e308]
TEXTS = [
    "",
    "..",
    "../escaped",
    "sub/../../escaped",
    "sub",
    "a\0",
    "x" * 5000,
    "O",
    "<U1",
    "V0",
    "V2000000000",
]
OTHERS = [None, True, [], {}, [[]], [-1], [2**40, 2**40], [0, 2**62], {"per_rank": 0}, {"str": "7aCA"}]


def write_sealed(path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    path.write_bytes(b'{"xxh3":"%s","body":%s}' % (xxhash.xxh3_128_hexdigest(data).encode(), data))


def rewrite(run, change):
    path = max(run.glob("manifests/*"))
    manifest = reader.unseal(path)
    change(manifest)
    write_sealed(path, manifest)


def rewrite_part(run, number, change):
    def change_entry(manifest):
        entry = manifest["parts"][number]
        part = json.loads((run / entry[0]).read_bytes())
        change(part)
        (run / entry[0]).write_bytes(data := json.dumps(part).encode())
        entry[1:3] = len(data), xxhash.xxh3_128_hexdigest(data)

    rewrite(run, change_entry)


def places(node):
    """Every container and key. A few items stand for a long list of numbers."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys[:2] if len(keys) > 500 else keys:
        yield node, key
        yield from places(node[key])


def mutate(part, chance, escape):
    everywhere = list(places(part))
    if not everywhere:
        return
    parent, key = chance.choice(everywhere)
    old = parent[key]
    alike = [node[at] for node, at in everywhere if type(node[at]) is type(old)]
    match chance.randrange(8):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent.insert(key, old)
        case 1 if isinstance(parent, dict):
            parent[chance.choice([at for _, at in everywhere if isinstance(at, str)])] = parent.pop(key)
        case 2 | 3 | 4:
            parent[key] = copy.deepcopy(chance.choice(alike))
        case 5 | 6 if isinstance(old, int | float | str):
            parent[key] = chance.choice([*TEXTS, escape] if isinstance(old, str) else NUMBERS)
        case _:
            parent[key] = copy.deepcopy(chance.choice(NUMBERS + TEXTS + OTHERS))


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except cloudckpt.CheckpointError as error:
        return type(error).__name__
    return "value"


def resume(run, folder, then_save):
    with cloudckpt.Checkpointer(run, tuning=ONE_THREAD) as checkpointer:
        checkpointer.restore(blank(folder), None if then_save else 20, strict=False)
        if then_save:
            checkpointer.save(30, {})


def main(original, seed, count):
    warnings.simplefilter("ignore")
    logging.disable()
    run, folder = original.with_name("mutant"), original.with_name("restored") / "files"
    resume(original, folder, then_save=False)  # imports all that is needed
    cap = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = Counter()
    for number in range(seed, seed + count):
        print(number, file=sys.stderr, flush=True)  # the last one names a crash
        chance = random.Random(number)
        shutil.copytree(original, run)
        is_record = chance.random() < 0.15
        path = max(run.glob("log/*" if is_record else "manifests/*"))
        body = reader.unseal(path)
        part = body if is_record or chance.random() < 0.4 else body["content"]["tree"]
        for _ in range(chance.choice([1, 1, 2])):
            mutate(part, chance, str(original.with_name("escaped")))
        write_sealed(path, body)
        outcomes[outcome(cloudckpt.load, run, "best" if is_record else 20, tuning=ONE_THREAD)] += 1
        outcomes[outcome(cloudckpt.checkpoints, run, tuning=ONE_THREAD)] += is_record
        outcomes[outcome(resume, run, folder, then_save=is_record)] += 1
        shutil.rmtree(run)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
