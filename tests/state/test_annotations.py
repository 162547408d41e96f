"""A restore finds the classes that annotations refer to, whatever else in them cannot be resolved."""

import dataclasses
import importlib.util
import sys
import textwrap
import types

import pytest

import cloudckpt
from tests.state.support import Holder, restore, save

PRELUDE = """
import enum, typing
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, NewType, Optional, TypedDict
import attrs, cloudckpt, pydantic, typing_extensions

@dataclass
class Inner:
    value: int = 1

class Namespace:
    Nested = Inner

type Plain = Inner | None
type Chained = list[Plain] | None
type Generic[T] = T | None
type Recursive = list[Recursive] | Inner | None
type Broken = Missing | list[Inner]
type BrokenRecursive = Missing[BrokenRecursive, Plain]
type Unresolvable = Missing
type Quoted = list["Inner"]
type Bounded[T: Inner | Missing] = T
Backported = typing_extensions.TypeAliasType("Backported", "Inner | Missing")
Renamed = NewType("Renamed", Inner)
Circular = "Circular | Inner"
"""
FAMILIES = {
    "dataclass": "@dataclass\nclass Outer:\n{fields}",
    "slots": "@dataclass(slots=True)\nclass Outer:\n{fields}",
    "inherited": "@dataclass\nclass Base:\n{fields}\n@dataclass\nclass Outer(Base):\n    last: int = 0",
    "named tuple": "class Outer(NamedTuple):\n{fields}",
    "attrs": "@cloudckpt.register\n@attrs.define\nclass Outer:\n{fields}",
    "pydantic": "class Outer(pydantic.BaseModel):\n{fields}\nOuter = Outer.model_construct",
    "typed dict": (
        "class Base(TypedDict):\n{fields}\nclass Items(Base):\n    last: int\n"
        "@dataclass\nclass Outer:\n    field: Items | None = None"
    ),
}
HINTS = [
    "Inner | None",
    "Missing | Inner",
    "dict[Missing, list[Inner]]",
    "Missing[Inner]",
    "typing.missing | Namespace.Nested",
    "Optional['Inner']",
    "list['Missing | Inner']",
    "Annotated[Inner, Missing()]",
    "tuple[Inner, int | 5]",
    "Plain",
    "Chained",
    "Generic[Inner]",
    "Recursive",
    "Broken",
    "BrokenRecursive",
    "Unresolvable | Inner",
    "Quoted",
    "Bounded",
    "Backported",
    "Renamed",
    "Circular",
]
DEFERRED_ONLY = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs 3.14")
DEFERRED = pytest.param("deferred", marks=DEFERRED_ONLY)
each_style = pytest.mark.parametrize("style", ["future import", "quoted", DEFERRED])


@pytest.fixture
def define(monkeypatch, request):
    def define_module(source, header=""):
        module = types.ModuleType(f"annotated_{abs(hash(request.node.name))}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(header + PRELUDE + textwrap.dedent(source), vars(module))
        return module

    return define_module


def define_outer(define, family, style, hint):
    quote = repr if style == "quoted" else str
    fields = f"    other: {quote('Missing')} = None\n    field: {quote(hint)} = None"
    if family == "typed dict":
        fields = fields.replace(" = None", "")
    header = "from __future__ import annotations" if style == "future import" else ""
    return define(FAMILIES[family].format(fields=fields), header)


def assert_round_trips(uri, make_outer, inner):
    save(uri, {"outer": make_outer(field=inner)})
    restored = restore(uri, {"outer": make_outer()})["outer"].field
    assert restored == inner and type(restored) is type(inner)


@each_style
@pytest.mark.parametrize("hint", HINTS)
def test_each_kind_of_hint(uri, define, style, hint):
    module = define_outer(define, "dataclass", style, hint)
    assert_round_trips(uri, module.Outer, module.Inner(3))


@each_style
@pytest.mark.parametrize("hint", ["Missing | list[Inner]", "Broken"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_record(uri, define, family, style, hint):
    module = define_outer(define, family, style, hint)
    assert_round_trips(uri, module.Outer, module.Inner(3))


@pytest.mark.parametrize(
    "source",
    [
        "@dataclass\nclass Outer[T: Inner]:\n    field: T = None",
        "@dataclass\nclass Outer[T: Inner | Missing]:\n    field: 'T' = None",
        "@dataclass\nclass Outer[T: (Missing, 'Inner')]:\n    field: T = None",
        "@dataclass\nclass Base[T]:\n    field: T = None\nclass Outer(Base[Inner]): pass",
        "class Box[T](pydantic.BaseModel):\n    field: T | None = None\nOuter = Box[Inner]",
        "@dataclass\nclass Outer:\n    Inner: 'Inner' = None\n    field: object = None",
        "@dataclass\nclass Outer:\n    Own = Inner\n    type Alias = Own | Missing\n    field: Alias = None",
    ],
)
def test_type_parameters_and_class_scopes(uri, define, source):
    module = define(source)
    assert_round_trips(uri, module.Outer, module.Inner(3))


@pytest.mark.parametrize(
    "hint",
    [
        "Alias",
        pytest.param("Missing | Local", marks=DEFERRED_ONLY),
        pytest.param("typing.missing[Local]", marks=DEFERRED_ONLY),
    ],
)
def test_a_class_that_is_local_to_a_function(uri, define, hint):
    module = define(f"""
        def make_classes():
            @dataclass
            class Local:
                value: int
            type Alias = Missing | Local
            @dataclass
            class Outer:
                field: {hint} = None
            return Outer, Local
    """)
    outer, local = module.make_classes()
    assert_round_trips(uri, outer, local(3))


@pytest.mark.parametrize("hint", ["Literal[Mode.FAST]", "'Missing | Literal[Mode.FAST]'"])
def test_an_enum_in_a_literal(uri, define, hint):
    module = define(f"Mode = enum.Enum('Mode', 'FAST')\n@dataclass\nclass Outer:\n    field: {hint} = None")
    assert_round_trips(uri, module.Outer, module.Mode.FAST)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs 3.15")
@pytest.mark.parametrize("hint", ["Missing | Lazy", "'Lazy'", "'lazy_module.Inner'"])
def test_a_lazy_import(uri, define, monkeypatch, hint):
    monkeypatch.setitem(sys.modules, "lazy_module", library := define(""))
    imports = "lazy import lazy_module\nlazy from lazy_module import Inner as Lazy"
    module = define(f"{imports}\n@dataclass\nclass Outer:\n    field: {hint} = None")
    assert_round_trips(uri, module.Outer, library.Inner(3))


@each_style
def test_a_class_that_no_annotation_refers_to_stays_unknown(uri, define, style):
    module = define_outer(define, "dataclass", style, "Unresolvable")
    save(uri, {"outer": module.Outer(field=module.Inner(3))})
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(Inner\)"):
        restore(uri, {"outer": module.Outer()})


@pytest.mark.filterwarnings("always")
def test_searching_a_generic_object_emits_no_deprecation_warning(uri, define, recwarn):
    class GenericHolder[T](Holder):
        pass

    save(uri, {"object": GenericHolder(value=define("").Inner())})
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(Inner\)"):  # so the search was complete
        restore(uri, {"object": GenericHolder(value=None)})
    assert [str(warning.message) for warning in recwarn] == []


def test_a_stored_class_name_never_executes_a_lazily_loaded_module(uri, tmp_path, monkeypatch):
    path, marker = tmp_path / "lazy_module.py", tmp_path / "executed"
    path.write_text(f"open({str(marker)!r}, 'w').close()")
    save(uri, {"record": dataclasses.make_dataclass("Record", ["value"], module="lazy_module")(1)})
    spec = importlib.util.spec_from_file_location("lazy_module", path)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy_module", module)
        assert cloudckpt.load(uri) == {"record": {"value": 1}}
    assert not marker.exists()


def test_a_stored_class_name_never_resolves_a_proxy(uri, monkeypatch):
    accessed = []

    class Proxy:
        def __getattribute__(self, name):
            accessed.append(name)
            return object.__getattribute__(self, name)

    save(uri, {"record": dataclasses.make_dataclass("Proxied", ["value"], module=__name__)(1)})
    monkeypatch.setitem(globals(), "Proxied", Proxy())
    assert cloudckpt.load(uri) == {"record": {"value": 1}}
    assert accessed == []
