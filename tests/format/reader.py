"""A reader of an undamaged run in folders, written from docs/format*.md. It needs no torch or cloudckpt."""

import argparse
import base64
import builtins
import collections
import datetime as dt
import decimal
import fractions
import json
import math
import pathlib
import re
import struct
import types
import uuid
import zoneinfo

import numpy as np
import xxhash

ITEM_SIZES = {
    2: ["uint16", "int16", "float16", "bfloat16", "bits16"],
    4: ["uint32", "int32", "float32", "complex32", "bcomplex32"],
    8: ["uint64", "int64", "float64", "complex64"],
    16: ["complex128"],
}


def unseal(path):
    data = path.read_bytes()
    body = data[50:-1]
    assert data == b'{"xxh3":"%s","body":%s}' % (xxhash.xxh3_128_hexdigest(body).encode(), body)
    value = json.loads(body)
    assert value["version"] in (1, 2, 3)
    return value


def log(run):
    records = [unseal(path) for path in sorted(run.glob("log/*")) if re.fullmatch(r"\d{12}\.json", path.name)]
    if records and records[-1].get("removing"):
        raise ValueError(f"{run} is being deleted")
    return records


def order(summary):
    return summary.get("launch", 0), summary["generation"], summary["created"]


def rank(commit):
    own = order(commit["summary"])
    return max(own[0], commit.get("shipped_by", 0)), *own


def commits(run):
    """The checkpoints that one location has a manifest of, oldest first."""
    made = [record.get("added") or record["tip"] for record in log(run) if record["claim"] != record["slot"]]
    made.sort(key=rank)
    return [commit for commit in made if (run / commit["manifest"]).exists()]


def needs(run, commit):
    """The keys of the data objects that a checkpoint needs."""
    manifest = unseal(run / commit["manifest"])
    in_parts = {key for part, _, _, objects, *_ in manifest.get("parts", []) for key in (part, *objects)}
    return in_parts | {data["key"] for data in manifest["objects"]}


def index(run):
    """By the key of each object that is still there: a commit and its data, or late metrics."""
    entries = {}
    for page in map(unseal, run.glob("index/*.json")):
        entries |= page.get("late_metrics", {})
        for commit, numbers in page.get("checkpoints", []):
            entries[commit["manifest"]] = commit, {key for n in numbers for key in page["groups"][n]}
    return {key: entry for key, entry in entries.items() if (run / key).exists()}


COPY, STAMP, NAME = r"(?P<slot>\d{12})-(?P<id>[0-9a-f]{16})", r"(?P<stamp>\d{18})", r"(?P<name>[\w.-]+)"
MARKS = {
    "tag": rf"{COPY}\.{STAMP}-[0-9a-f]{{16}}\.tag\.{NAME}\.json",
    "metrics": rf"{COPY}\.{STAMP}-[0-9a-f]{{16}}\.metrics\.json",
    "untag": rf"{STAMP}\.untag\.{NAME}\.json",
    "gate": rf"{COPY}\.\d+\.gate",
}


def marks(run, kind):
    """Each is a dict of what its key says, and its `path`."""
    found = ((path, re.fullmatch(MARKS[kind], path.name)) for path in run.glob("marks/*"))
    return [match.groupdict() | {"path": path} for path, match in found if match]


def marks_in_force(locations, kind):
    """Oldest first, without those of condemned copies."""
    found = []
    for run in locations:
        condemned = {gate["slot"] for gate in marks(run, "gate") if gate["path"].stat().st_size}
        found += [mark for mark in marks(run, kind) if mark.get("slot") not in condemned]
    return sorted(found, key=lambda mark: mark["stamp"])


def comparable(run, other):
    """One location's commits, each with the launch that it counts for beside those of the other."""
    tips = [record["tip"] for record in log(run) if record["tip"]]
    here = {commit["summary"]["id"]: rank(commit) for commit in [*tips, *commits(run)]}
    adopted = [c for c in commits(other) if c["summary"]["id"] in here and rank(c)[0] > rank(c)[1]]
    for commit in commits(run):
        built_on = [c for c in adopted if here[c["summary"]["id"]] <= rank(commit)]
        yield commit | {"shipped_by": max(rank(c)[0] for c in [commit, *built_on])}


def by_the_clock(primary, backup):
    """The backup's comparable commits, where those of version 1 may overtake the primary's."""
    tips = [(record["version"], record["tip"]["summary"]) for record in log(primary) if record["tip"]]
    old = next((tip for version, tip in reversed(tips) if version == 1), None)
    rivals = [rank(commit) for commit in comparable(primary, backup) if not rank(commit)[0]]
    overtakes = False
    for commit in comparable(backup, primary):
        summary = commit["summary"]
        if rivals and rank(commit) <= rivals[-1] and all(tip["id"] != summary["id"] for _, tip in tips):
            overtakes |= not old or any(summary[key] > old[key] for key in ("created", "generation"))
        yield commit | {"shipped_by": max(commit["shipped_by"], int(overtakes))}


class Run:
    """A primary and its backup. `summaries` lists the checkpoints, oldest first, with their marks applied."""

    def __init__(self, primary, backup=None):
        locations = [primary, backup] if backup else [primary]
        copies = [(backup, commit) for commit in (by_the_clock(primary, backup) if backup else ())]
        copies += [(primary, c) for c in (comparable(primary, backup) if backup else commits(primary))]
        copies.sort(key=lambda copy: rank(copy[1]))
        self.copies = {commit["summary"]["id"]: (run, commit) for run, commit in copies}
        self.rules = log(copies[-1][0])[-1]["rules"]

        ended = {untag["name"]: untag["stamp"] for untag in marks_in_force(locations, "untag")}
        self.tags = [t for t in marks_in_force(locations, "tag") if t["stamp"] >= ended.get(t["name"], "")]
        late = marks_in_force(locations, "metrics")
        self.summaries = []
        for key, (_, commit) in self.copies.items():
            metrics = dict(commit["summary"].get("metrics", {}))
            for mark in (mark for mark in late if mark["id"] == key):
                metrics |= unseal(mark["path"]).get("metrics", {})
            tags = sorted({tag["name"] for tag in self.tags if tag["id"] == key})
            numbers = {name: float(value) for name, value in metrics.items()}
            self.summaries.append(commit["summary"] | {"metrics": numbers, "tags": tags})

    def last(self, **fields):
        return next((s for s in reversed(self.summaries) if all(s.get(k) == fields[k] for k in fields)), None)

    def find(self, which):
        """The summary that a name means, or None."""
        if which == "best":
            name, sign = self.rules.get("best_metric"), -1 if self.rules.get("best_mode") == "max" else 1
            scored = [s for s in self.summaries if not math.isnan(s["metrics"].get(name, math.nan))]
            found = self.last(best=True), min(scored, key=lambda s: sign * s["metrics"][name], default=None)
            return max(filter(None, found), key=self.summaries.index, default=None)
        if which == "finite":
            resumable = [s for s in reversed(self.summaries) if not s.get("mid_step")]
            accepted = (True, None) if resumable and resumable[0].get("finite") is False else (True,)
            return next((s for value in accepted for s in resumable if s.get("finite") is value), None)
        if str(which).startswith("tag:"):
            ids = [tag["id"] for tag in self.tags if tag["name"] == which[4:] and tag["id"] in self.copies]
            return self.last(id=ids[-1]) if ids else None
        return self.last(**{"latest": {}, "final": {"final": True}}.get(which, {"step": which}))


class Checkpoint:
    """`make_torch(tag, *parts)` builds what belongs to torch."""

    def __init__(self, run, tip, make_torch=lambda *parts: parts):
        manifest = unseal(run / tip["manifest"])
        assert manifest["summary"]["id"] == tip["summary"]["id"]
        self.content, self.make_torch = manifest["content"], make_torch
        for key, size, digest, *_ in manifest.get("parts", []):
            data = (run / key).read_bytes()
            assert (len(data), xxhash.xxh3_128_hexdigest(data)) == (size, digest)
            part = json.loads(data)
            manifest["objects"] += part["objects"]
            self.content.setdefault("ranks", []).append(part["rank"])
            for name, (dtype, shape, shards) in part["tensors"].items():
                self.content["tensors"].setdefault(name, [dtype, shape, []])[2].extend(shards)
        self.places = {
            digest: (run / data["key"], offset, length)
            for data in manifest["objects"]
            for digest, offset, length in data["chunks"]
        }

    def chunk(self, digest):
        path, offset, length = self.places[digest]
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        assert xxhash.xxh3_128_hexdigest(data) == digest
        return data

    def bytes_of(self, name):
        dtype, shape, shards = self.content["tensors"][name]
        item = next((size for size, names in ITEM_SIZES.items() if dtype in names), 1)
        whole = np.zeros([*shape, item], np.uint8)
        for offset, size, chunks in shards:
            box = tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))
            whole[box] = np.frombuffer(b"".join(map(self.chunk, chunks)), np.uint8).reshape([*size, item])
        return whole.tobytes()

    def pairs(self, pairs):
        return {self.value(key): self.value(value) for key, value in pairs}

    def value(self, node):
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        return getattr(self, "tag_" + tag)(body) if hasattr(self, "tag_" + tag) else SIMPLE[tag](self, body)

    def tag_state_dict(self, body):
        state = collections.OrderedDict(self.pairs(body[0]))
        state._metadata = self.value(body[1])
        return state

    def tag_record(self, body):
        kind, name, data, attributes = body[0], body[1], self.value(body[2]), self.pairs(body[3])
        if kind == "fields":
            return data | {key: item for key, item in attributes.items() if not key.endswith("__")}
        if kind == "named_tuple":
            return tuple(data.values())
        return name.replace(":", ".") if kind == "code" else data

    def tag_tensor(self, name):
        return self.make_torch("tensor", *self.content["tensors"][name][:2], self.bytes_of(name))

    def tag_ndarray(self, body):
        dtype = np.lib.format.descr_to_dtype(self.value(body[0]))
        return np.frombuffer(self.bytes_of(body[2]), dtype).reshape(body[1])

    def tag_numpy_scalar(self, body):
        return np.frombuffer(base64.b64decode(body[1]), np.lib.format.descr_to_dtype(self.value(body[0])))[0]

    def tag_joined(self, index):
        parts = [self.value(rank["values"][index]) for rank in self.content["ranks"]]
        return dict(sorted({key: item for part in reversed(parts) for key, item in part.items()}.items()))

    def tag_per_rank(self, index):
        values = [self.value(rank["values"][index]) for rank in self.content["ranks"]]
        return values if len(values) > 1 else values[0]


class FrozenDict(dict):
    """For a Python before 3.15."""

    def __hash__(self):
        return hash(frozenset(self.items()))


def clock(kind, text, zone=None, fold=0):
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
SIMPLE = {
    "int": lambda _, body: int(body, 16),
    "float": lambda _, body: struct.unpack(">d", bytes.fromhex(body))[0],
    "default_dict": lambda read, body: collections.defaultdict(None, read.pairs(body[0])),
    "simple_namespace": lambda read, body: types.SimpleNamespace(**read.pairs(body)),
    "datetime": lambda read, body: clock(dt.datetime, *read.value(body)),
    "time": lambda read, body: clock(dt.time, *read.value(body)),
    "date": lambda _, body: dt.date.fromisoformat(*body),
    "timedelta": lambda _, body: dt.timedelta(*body),
    "timezone": lambda read, body: dt.timezone(*read.value(body)),
    "zone": lambda _, body: zoneinfo.ZoneInfo(*body),
    "uuid": lambda _, body: uuid.UUID(*body),
    "decimal": lambda _, body: decimal.Decimal(*body),
    "fraction": lambda read, body: fractions.Fraction(*read.value(body)),
    "numpy_dtype": lambda read, body: np.lib.format.descr_to_dtype(read.value(body)),
    "torch_constant": lambda read, body: read.make_torch("torch_constant", body),
    "slice": lambda read, body: slice(*read.value(body)),
    "complex": lambda _, body: complex(*struct.unpack(">dd", bytes.fromhex(body))),
    "str": lambda _, body: base64.b64decode(body).decode(errors="surrogatepass"),
    "bytes": lambda _, body: base64.b64decode(body),
    "blob": lambda read, body: read.bytes_of(body),
    "bytearray": lambda read, body: bytearray(read.bytes_of(body)),
    "range": lambda _, body: range(*(int(number, 16) for number in body)),
    "path": lambda read, body: PATHS[body[0]](read.value(body[1])),
    "tuple": lambda read, body: tuple(read.value(body)),
    "set": lambda read, body: set(read.value(body)),
    "frozenset": lambda read, body: frozenset(read.value(body)),
    "deque": lambda read, body: collections.deque(*read.value(body)),
    "dict": lambda read, body: read.pairs(body),
    "frozendict": lambda read, body: getattr(builtins, "frozendict", FrozenDict)(read.pairs(body)),
    "ordered_dict": lambda read, body: collections.OrderedDict(read.pairs(body)),
    "counter": lambda read, body: collections.Counter(read.pairs(body)),
    "namespace": lambda read, body: argparse.Namespace(**read.pairs(body)),
    "object": lambda read, body: read.value(body),
    "optimizer": lambda read, body: read.value(body[0]),
    "size": lambda read, body: read.make_torch("size", body),
    "dtype": lambda read, body: read.make_torch("dtype", body),
    "device": lambda read, body: read.make_torch("device", body),
    "sparse": lambda read, body: read.make_torch("sparse", *read.value(body)),
    "tensor_subclass": lambda read, body: read.make_torch(
        "tensor_subclass", *body[:4], read.pairs(body[4]), read.value(body[5])
    ),
    "parameter": lambda read, body: read.make_torch("parameter", *read.value(body)),
    "folder": lambda read, body: {
        read.value(item[0]): read.bytes_of(item[1]) for item in body if len(item) == 2
    },
}
