"""Finds the frame of the function that runs a loop, and analyzes how its code uses a variable."""

import ctypes
import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from cloudckpt._state.references import get_used_globals


def iter_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def is_iterator_frame(frame: FrameType) -> bool:
    """Whether `frame` only passes a loop's items on, as a progress bar's does."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def find_loop_frame() -> FrameType | None:
    """Return the frame that is fetching an item from the iterator whose code calls this."""
    frames = itertools.dropwhile(lambda frame: not is_iterator_frame(frame), iter_frames())
    return next(itertools.filterfalse(is_iterator_frame, frames), None)


def get_locals(frame: FrameType) -> dict[str, Any]:
    frame_locals = frame.f_locals
    variables = dict(frame_locals)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # There, it is a copy that would keep stale values alive. A script may hold it through `locals()`.
        if sys.getrefcount(frame_locals) <= 3:  # the frame, this variable and the argument
            frame_locals.clear()
    return variables


def iter_variable_accesses(instruction: dis.Instruction) -> Iterator[tuple[str, bool]]:
    """Yield the name of each variable that `instruction` accesses, and whether it is a read."""
    operations = [word for word in instruction.opname.split("_") if word not in ("BORROW", "CHECK")]
    if operations[-1] in ("FAST", "NAME", "GLOBAL", "DEREF"):
        names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        for name, operation in zip(names, operations[::2], strict=False):  # such as STORE_FAST_LOAD_FAST
            yield name, operation == "LOAD"


def _iter_accesses(frame: FrameType) -> Iterator[tuple[int, str, bool]]:
    """Yield the offset and the name of each later access to a variable, and whether it is a read."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            yield from ((instruction.offset, *access) for access in iter_variable_accesses(instruction))


def find_live_names(frame: FrameType) -> list[str]:
    """Return the variables that the code after the current instruction reads before it assigns them."""
    is_live: dict[str, bool] = {}
    for _, name, is_read in _iter_accesses(frame):
        is_live.setdefault(name, is_read)
    return [name for name in is_live if is_live[name]]


def is_read_once_per_step(frame: FrameType, name: str) -> bool:
    """Whether the only later read of `name` is a `next(name)` that is in no inner loop."""
    reads = [(offset, variable) for offset, variable, is_read in _iter_accesses(frame) if is_read]
    indices = [index for index, (_, variable) in enumerate(reads) if variable == name]
    if len(indices) != 1 or reads[indices[0] - 1][1] != "next":
        return False
    return not any(
        jump.opcode in dis.hasjrel and frame.f_lasti < jump.argval <= reads[indices[0]][0] < jump.offset
        for jump in dis.get_instructions(frame.f_code)
    )


def is_assigned_periodically(code: CodeType, name: str) -> bool:
    """Whether a condition with `%`, such as `step % 100 == 0`, guards an assignment to `name`."""
    instructions = list(dis.get_instructions(code))
    lines = {i.positions.lineno for i in instructions if i.positions and i.argrepr == "%"}
    jumps = [
        i
        for i in instructions
        if i.opname.startswith("POP_JUMP") and i.positions and i.positions.lineno in lines
    ]
    stores = [i.offset for i in instructions if i.opname.startswith("STORE") and i.argval == name]
    return any(jump.offset < offset < jump.argval for jump in jumps for offset in stores)


def read_variables(code: CodeType) -> dict[str, Any]:
    """Return the locals of the innermost frame that runs `code`, and the globals that it uses."""
    frame = next((frame for frame in iter_frames() if frame.f_code is code), None)
    variables = get_used_globals(code, frame.f_globals) | get_locals(frame) if frame else {}
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def assign_variable(frame: FrameType, name: str, value: Any) -> None:
    frame_locals = frame.f_locals
    (frame_locals if name in frame_locals else frame.f_globals)[name] = value
    if sys.version_info < (3, 13):  # there, a function's `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
