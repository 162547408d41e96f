"""Find, in a script's source, the variables that training depends on.

A check runs few steps, in which an early-stopping counter changes the state no more than a running loss does.
The analysis ignores scopes. An attribute is identified by its name, as `.count`.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

_LOGGING_CALL = re.compile(
    "(print|log|writ|report|flush|append|reset|zero_$|reduce|add_scalar|postfix|descr)(?!.*backward$)", re.I
)
_EFFECT = ""  # in the graph, it stands for every statement that does more than to assign or to log


def classify_accumulators(filenames: Iterable[str]) -> dict[str, bool]:
    """For each name updated from its own value, return whether it reaches a statement with an effect."""
    inputs: defaultdict[str, set[str]] = defaultdict(set)

    def visit_node(node: ast.AST, conditions: set[str], function: str) -> None:
        if isinstance(node, ast.If | ast.While):
            conditions = conditions | _find_names(node.test)
        elif isinstance(node, ast.FunctionDef):
            conditions, function = set(), node.name
        for output in _find_outputs(node, function):
            inputs[output] |= conditions | _find_names(node)
            if isinstance(node, ast.AugAssign):
                inputs[output].add(output)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit_node(child, conditions, function)

    for module in _parse_files(filenames):
        visit_node(module, set(), _EFFECT)
    reached: set[str] = set()
    frontier = {_EFFECT}
    while frontier:
        reached |= frontier
        frontier = {name for output in frontier for name in inputs[output]} - reached
    return {name: name in reached for name, names in inputs.items() if name in names}


def classify_loop_variables(script_lines: Iterable[tuple[str, int]]) -> dict[str, bool]:
    """For each name in the loops around `script_lines`, return whether it is live when an iteration starts.

    A name is not if each iteration overwrites it before reading it. Its difference is then only an effect.
    """
    is_live: dict[str, bool] = {}
    for filename, line in script_lines:
        nodes = [node for module in _parse_files([filename]) for node in ast.walk(module)]
        for loop in nodes:
            if isinstance(loop, ast.For | ast.While) and loop.lineno <= line <= (loop.end_lineno or 0):
                functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
                inner_loops = [node for node in ast.walk(loop) if isinstance(node, ast.For) and node != loop]
                indices = {name for node in inner_loops for name in _find_outputs(node.target, _EFFECT)}
                assigned: set[str] = set()
                live = set(_iter_live_names([loop], assigned, functions, indices))
                is_live = dict.fromkeys(assigned, False) | is_live | dict.fromkeys(live, True)
    return is_live


def _iter_live_names(
    nodes: Iterable[ast.AST], assigned: set[str], functions: dict[str, ast.FunctionDef], indices: set[str]
) -> Iterator[str]:
    """Yield the names that `nodes` read while they are not in `assigned`, and add those that they overwrite.

    A store at a slice, or at one of the `indices` of an inner loop, is taken to fill a whole buffer.
    """
    visit = partial(_iter_live_names, functions=functions, indices=indices)
    for node in nodes:
        match node:
            case ast.If(test, body, orelse):
                yield from visit([test], assigned)
                yield from visit(body, if_true := {*assigned})
                yield from visit(orelse, if_false := {*assigned})
                assigned |= if_true & if_false
            case ast.Assign(targets, value):
                yield from visit([value, *targets], assigned)
            case ast.AugAssign(ast.Name(name) | ast.Subscript(ast.Name(name)), _, value):
                yield from visit([ast.Name(name, ast.Load()), value], assigned)
            case ast.Subscript(ast.Name(name), index, ast.Store()) if (
                isinstance(index, ast.Slice) or _find_names(index) & indices
            ):
                assigned.add(name)
            case ast.Call(ast.Attribute(ast.Name(name), "copy_"), arguments):
                yield from visit(arguments, assigned)
                assigned.add(name)
            case ast.Name(name, ast.Store()) | ast.arg(name):
                assigned.add(name)
            case ast.Name(name) if name in functions:  # it may read a global
                yield from visit([functions.pop(name)], {*assigned})
            case ast.Name(name) if name not in assigned:
                yield name
            case _:
                yield from visit(ast.iter_child_nodes(node), assigned)


def _parse_files(filenames: Iterable[str]) -> Iterator[ast.Module]:
    for filename in filenames:
        with suppress(OSError, SyntaxError):  # as for `python -c`
            yield ast.parse(Path(filename).read_bytes())


def _find_outputs(node: ast.AST, function: str) -> list[str]:
    """Return the names that the statement or the assignment target `node` writes."""
    match node:
        case ast.Assign(targets=targets) | ast.Tuple(elts=targets):
            return [output for target in targets for output in _find_outputs(target, function)]
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            return _find_outputs(target, function)
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return [f".{name}"]
        case ast.Return(value=ast.expr()):
            return [function]
        case ast.Expr(value=ast.Call(func=callee)):
            return [] if _LOGGING_CALL.search(ast.unparse(callee)) else [_EFFECT]
        case ast.Attribute() | ast.Subscript() | ast.Break() | ast.Continue() | ast.Return():
            return [_EFFECT]
    return []


def _find_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads, except the callee of a discarded result, and a save's metrics."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return {name}
        case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
            return {f".{name}", *_find_names(owner)}
        case ast.keyword(arg="metrics"):
            return set()
        case ast.Call(func=ast.Attribute(value=owner)):
            children[0] = owner
        case ast.Expr(value=ast.Call(func=ast.Name()) as call):
            children = [*call.args, *call.keywords]
    return {name for child in children for name in _find_names(child)}
