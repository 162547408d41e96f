"""Finding the classes that a class's annotations refer to, even where some names cannot be resolved.

`typing.get_type_hints` evaluates whole expressions, so one undefined name hides all the others. Here, an
expression that is text, or that fails to evaluate, is read from its bytecode and resolved name by name.
All of it comes from the script's own classes, and none from a checkpoint.
"""

import dis
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from cloudckpt._state.values.adapters.base import SENTINEL

if sys.version_info >= (3, 14):
    import annotationlib

type _Scopes = tuple[Mapping[str, Any], ...]

_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # since Python 3.15
# By class name, which also matches the backports in typing_extensions: the attributes that hold further
# types. Python may evaluate each one only when it is read.
_TYPE_ATTRIBUTES = {
    "TypeAliasType": ("__value__", "__type_params__"),
    "TypeVar": ("__bound__", "__constraints__", "__default__"),
    "TypeVarTuple": ("__default__",),
    "ParamSpec": ("__default__",),
    "NewType": ("__supertype__",),
}


def find_references(cls: type, extra_hints: Iterable[Any] = ()) -> Iterator[Any]:
    """The classes, sentinels and `Literal` values in the annotations, type parameters and bases of `cls`.

    Inherited annotations are left out. `extra_hints` are resolved in the scope of `cls` too.
    """
    parameters = vars(cls).get("__type_params__")
    parameters = parameters if type(parameters) is tuple else ()
    scopes = {item.__name__: item for item in parameters}, vars(cls), _get_globals(cls.__module__)
    hints = [*_get_annotations(cls), *parameters, *vars(cls).get("__orig_bases__", ()), *extra_hints]
    return _HintVisitor().visit(hints, scopes)


def _get_annotations(cls: type) -> Iterable[Any]:
    if sys.version_info >= (3, 14):
        with suppress(Exception):  # from an expression that fails whatever its names are, such as `1 / 0`
            return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF).values()
    annotations = vars(cls).get("__annotations__")
    return annotations.values() if isinstance(annotations, dict) else ()


def _get_globals(module_name: Any) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module_name), "__dict__", {})


def _get_forward_scopes(reference: Any) -> _Scopes:
    """The names that a `ForwardRef` has captured: its resolved operands, its closure and its module."""
    names = dict(getattr(reference, "__extra_names__", None) or {})
    cells = getattr(reference, "__cell__", None) or {}
    for name, cell in (cells if isinstance(cells, dict) else {reference.__forward_arg__: cells}).items():
        with suppress(ValueError):  # the variable is unbound
            names[name] = cell.cell_contents
    return names, getattr(reference, "__globals__", None) or _get_globals(reference.__forward_module__)


class _HintVisitor:
    """One traversal of some type hints. Aliases may be recursive."""

    def __init__(self) -> None:
        self._visited: dict[int, object] = {}  # the values keep their ids in use
        self._active_expressions: set[str] = set()  # those being visited, since a text may name itself

    def visit(self, hint: Any, scopes: _Scopes) -> Iterator[Any]:
        kind = type(hint)
        if issubclass(kind, (type, *SENTINEL)):
            yield hint
        elif kind is str:
            yield from self._visit_text(hint, scopes)
        elif id(hint) not in self._visited:
            self._visited[id(hint)] = hint
            with suppress(Exception):  # an annotation can be any object, and must not hide the next one
                yield from self._visit_compound(hint, scopes)

    def _visit_compound(self, hint: Any, scopes: _Scopes) -> Iterator[Any]:
        kind = type(hint)
        if kind is list or kind is tuple:
            for item in hint:
                yield from self.visit(item, scopes)
        elif kind is _LAZY_IMPORT:
            yield from self.visit(hint.resolve(), scopes)
        elif isinstance(hint, typing.ForwardRef):
            yield from self._visit_text(hint.__forward_arg__, (*_get_forward_scopes(hint), *scopes))
        elif kind.__name__ in _TYPE_ATTRIBUTES:
            for name in _TYPE_ATTRIBUTES[kind.__name__]:
                yield from self._visit_attribute(hint, name, (_get_globals(hint.__module__), *scopes))
        elif (origin := typing.get_origin(hint)) is typing.Literal:
            yield from typing.get_args(hint)
        elif origin is typing.Annotated:
            yield from self.visit(typing.get_args(hint)[0], scopes)
        elif origin is not None:
            yield from self.visit([origin, *typing.get_args(hint)], scopes)

    def _visit_attribute(self, owner: Any, name: str, scopes: _Scopes) -> Iterator[Any]:
        try:
            value = getattr(owner, name)
        except Exception as error:
            # The next frame is that of the lazy expression. Python 3.12 has no other way to its code.
            if not (traceback := error.__traceback__ and error.__traceback__.tb_next):
                return  # this Python lacks the attribute
            frame = traceback.tb_frame
            code, variables, module = frame.f_code, dict(frame.f_locals), frame.f_globals
            del traceback, frame  # they refer back to this frame, and the cycle would keep the state alive
        else:
            yield from self.visit(value, scopes)
            return
        yield from self._visit_code(code, (variables, variables.get("__classdict__", {}), module, *scopes))

    def _visit_text(self, text: str, scopes: _Scopes) -> Iterator[Any]:
        if text in self._active_expressions:
            return
        try:
            code = compile(f"({text}\n,)", "<annotation>", "eval")  # a tuple also allows `*Ts`
        except (SyntaxError, ValueError):
            return
        self._active_expressions.add(text)
        yield from self._visit_code(code, scopes)
        self._active_expressions.remove(text)

    def _visit_code(self, code: types.CodeType, scopes: _Scopes) -> Iterator[Any]:
        """Visit each dotted name and each quoted type that the code loads. The code is not run."""
        values: list[Any] = []
        for instruction in dis.get_instructions(code):
            argument = instruction.argval
            if instruction.opname == "EXTENDED_ARG":
                continue
            if instruction.opname == "LOAD_ATTR":
                values = [found for owner in values for found in _find_attribute(owner, argument)]
            elif instruction.opcode in dis.hasconst:
                values = [argument]
            elif instruction.opname.startswith("LOAD_") and type(argument) is str:
                # Every scope counts, since a field's default may shadow the class of the same name.
                values = [scope[argument] for scope in scopes if argument in scope]
            else:
                values = []
            yield from self.visit(values, scopes)


def _find_attribute(owner: Any, name: str) -> list[Any]:
    with suppress(Exception):
        owner = owner.resolve() if type(owner) is _LAZY_IMPORT else owner
        if isinstance(owner, type | types.ModuleType):
            return [getattr(owner, name)]
    return []
