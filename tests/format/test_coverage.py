"""Whatever the code can write is in a frozen run and in the docs, so that no later release can lose it."""

import json
import re
from functools import cache
from pathlib import Path

import msgspec
import pytest

from cloudckpt._format import annotations, index, manifest, records
from cloudckpt._format.nodes import RECORD_KINDS
from cloudckpt._state.handlers.registry import HANDLERS
from tests.format import reader
from tests.format.test_frozen_files import DIGESTS

HERE = Path(__file__).parent
TAGS = {handler.tag for handler in HANDLERS if handler.tag}
ADVICE = "Describe it in docs/format*.md, teach reader.py, and store a run that has it in a new directory."
STRUCTS = [
    value
    for module in (index, manifest, annotations, records)
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, msgspec.Struct) and value.__module__ == module.__name__
    if not value.__struct_config__.array_like and value is not index.IndexEntry  # an entry is only in memory
]
NEVER_STORED = {"Summary.tags"}


@cache
def frozen_objects():
    """Every JSON object, at any depth, in the frozen runs."""
    found = []
    for path in (path for name in DIGESTS for path in (HERE / name).rglob("*") if path.is_file()):
        if (data := path.read_bytes()).startswith((b'{"xxh3":', b'{"rank":')):
            json.loads(data, object_hook=lambda value: found.append(value) or value)
    return found


def documented():
    """The words in code style in the tables of the format's pages."""
    pages = (HERE.parents[1] / "docs").glob("format*.md")
    rows = "".join(re.findall(r"(?m)^\|.*", "".join(page.read_text() for page in pages)))
    return {word for code in re.findall(r"`([^`]+)`", rows) for word in re.findall(r"\w+", code)}


def test_every_tag_and_every_kind_of_record():
    nodes = [value for value in frozen_objects() if len(value) == 1]
    assert TAGS - {tag for node in nodes for tag in node} == set(), ADVICE
    assert set(RECORD_KINDS) - {node["record"][0] for node in nodes if "record" in node} == set(), ADVICE
    assert {*TAGS, *RECORD_KINDS} - documented() == set(), ADVICE
    known = {*reader.SIMPLE, *(name.removeprefix("tag_") for name in vars(reader.Checkpoint))}
    assert TAGS - known == set(), ADVICE


def test_every_dtype():
    tables = [value["tensors"] for value in frozen_objects() if isinstance(value.get("tensors"), dict)]
    stored = {tensor[0] for table in tables for tensor in table.values()}
    assert set(manifest.ITEM_SIZES) - stored == set(), ADVICE
    in_ranges = {f"{kind}{bits}" for kind in ("int", "uint") for bits in range(2, 7)}  # "`int1` to `int7`"
    assert set(manifest.ITEM_SIZES) - in_ranges - documented() == set(), ADVICE


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_every_field_with_another_value_than_its_default(struct):
    fields = [f for f in msgspec.structs.fields(struct) if f"{struct.__name__}.{f.name}" not in NEVER_STORED]
    names = {field.encode_name for field in fields}
    assert names - documented() == set(), ADVICE
    # An object of an earlier version lacks the fields that were added since.
    required = {field.encode_name for field in fields if field.required}
    stored = [value for value in frozen_objects() if required <= value.keys() <= names]
    assert stored, ADVICE
    for field in fields:
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        values = (value[field.encode_name] for value in stored if field.encode_name in value)
        assert any(value != default for value in values), f"{field.name}: {ADVICE}"
