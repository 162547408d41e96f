"""Detects that a `for` statement ends without an exception: by `break`, `return` or an exhausted `zip`.

An iterator is finalized in the same way after those as after an exception, and a finalizer cannot raise. So
`sys.monitoring` runs a callback at the instructions that pop the statement's iterator. No exception reaches
them, and an error of the callback is raised at the statement. Other instructions are disabled after their
first event, and code without such an exit is never instrumented.
"""

import dis
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import islice, pairwise, takewhile
from types import CodeType, FrameType
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from cloudckpt._training.frames import get_locals, is_iterator_frame, iter_frames, iter_variable_accesses

_EVENT = sys.monitoring.events.INSTRUCTION
_EXCEPTION_EVENTS = (sys.monitoring.events.EXCEPTION_HANDLED, sys.monitoring.events.PY_UNWIND)
# Without it, an exception handler may jump to the instruction that follows an exhausted statement.
_HAS_POP_ITER = "POP_ITER" in dis.opmap
_UNASSIGNED_TOOL_IDS = (4, 3)
_TERMINATORS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_STATEMENT_ENDS = ("STORE_", "POP_TOP")  # of an assignment, and of a call whose result is unused
_TARGET_OPERATIONS = ("STORE_", "UNPACK_", "EXTENDED_ARG", "NOT_TAKEN")
_JUMP_OPERATIONS = ("JUMP_", "NOP", "EXTENDED_ARG", "NOT_TAKEN")
_CLOCK_NAMES = ("time", "monotonic", "perf_counter", "now")
_LOG_NAMES = ("print", "write", "debug", "info", "warning")


class LoopExit(NamedTuple):
    """Where in its body a loop was exited. The `if` block of a `break` does not count as statements.

    Only a time limit or an `islice` is known to end the launch and not the run. Any other exit may be an
    early stop that depends on a local variable, so a relaunch must repeat the steps that led to it.
    """

    has_begun: bool  # statements have run since the loop's last item
    has_ended: bool  # no statement remains
    is_launch_limit: bool
    is_break: bool = True  # False if an iterator between the statement and the loop is exhausted


type _Event = LoopExit | Literal["fetch", "enter_body", "exhaust"]


class BreakMonitor:
    """Calls `on_exit` as a `for` statement that is now fetching an item is exited.

    `on_exit` also gets the types of the statement's variables. Generators and iterators in between, such as a
    progress bar's, are included. If there are none, the statement `is_direct`. The monitor is active until it
    is garbage collected, and keeps no frame alive.
    """

    def __init__(self, on_exit: Callable[[LoopExit, list[type]], None], is_direct: bool) -> None:
        self._on_exit, self.has_entered_body = on_exit, False  # the iterator resets that for each item
        self._events: dict[tuple[int, int, int], tuple[_Event, list[str]]] = {}
        self.frame_ids: set[int] = set()
        for frame in islice(iter_frames(), 2, None):  # from the caller of the `__next__` that calls this
            code, is_outermost = frame.f_code, not is_iterator_frame(frame)
            self.frame_ids.add(id(frame))
            events, targets = _analyze_statement(code, frame.f_lasti, is_outermost and not is_direct)
            if events and (tool_id := _acquire_tool_id()) is not None:
                for offset, event in events.items():
                    self._events[id(frame), id(code), offset] = event, targets
                    _monitors[id(frame), id(code), offset] = self
                if not _event_offsets.setdefault(code, set()).issuperset(events):
                    _event_offsets[code].update(events)
                    sys.monitoring.set_local_events(tool_id, code, 0)  # enables the disabled instructions
                sys.monitoring.set_local_events(tool_id, code, _EVENT)
            if is_outermost:
                break
            is_direct = False
        self._head, self._is_fetching = (id(frame), id(code), frame.f_lasti), False

    def retain_if_fetching(self) -> None:
        """Call from the iterator's finalizer, which `islice` and Python 3.12 run before the exit's event.

        This keeps the loop alive until that event, or until an exception shows that there will be none.
        """
        is_fetching = any((id(each), id(each.f_code), each.f_lasti) == self._head for each in iter_frames())
        if is_fetching and self._events and (tool_id := _acquire_tool_id()) is not None:
            _retained_monitors.add(self)
            sys.monitoring.set_events(tool_id, sum(_EXCEPTION_EVENTS))

    def handle_event(self, frame: FrameType, key: tuple[int, int, int]) -> None:
        event, targets = self._events.get(key, (None, []))
        if event == "fetch":
            self._is_fetching = True
        elif event == "enter_body":
            self._is_fetching, self.has_entered_body = False, True
        elif event and (event != "exhaust" or _HAS_POP_ITER or self._is_fetching):
            _release_monitors(frame)
            self._events, variables = {}, get_locals(frame)
            if event == "exhaust":
                is_slice = self.has_entered_body and "islice" in frame.f_code.co_names
                event = LoopExit(self.has_entered_body, self.has_entered_body, is_slice, is_break=False)
            self._on_exit(event, [type(variables.get(name)) for name in targets])


_retained_monitors: set[BreakMonitor] = set()
# By the id of the frame, the id of its code, and the offset.
_monitors: WeakValueDictionary[tuple[int, int, int], BreakMonitor] = WeakValueDictionary()
_event_offsets: dict[CodeType, set[int]] = {}


@cache
def _acquire_tool_id() -> int | None:
    tool_id = next((each for each in _UNASSIGNED_TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
    if tool_id is not None:
        sys.monitoring.use_tool_id(tool_id, "cloudckpt")
        sys.monitoring.register_callback(tool_id, _EVENT, _handle_instruction)
        for event in _EXCEPTION_EVENTS:
            sys.monitoring.register_callback(tool_id, event, _handle_exception)
    return tool_id


def _release_monitors(frame: FrameType) -> None:
    if released := [monitor for monitor in list(_retained_monitors) if id(frame) in monitor.frame_ids]:
        _retained_monitors.difference_update(released)
        if not _retained_monitors:
            sys.monitoring.set_events(_acquire_tool_id() or 0, 0)


def _handle_exception(code: CodeType, offset: int, error: BaseException) -> None:
    """A generator between the statement and the loop may catch `error`, and then look exhausted."""
    if not isinstance(error, GeneratorExit | StopIteration):
        _release_monitors(sys._getframe(1))


def _handle_instruction(code: CodeType, offset: int) -> object:
    frame = sys._getframe(1)  # this may run in every step, and `iter_frames` is slower
    if monitor := _monitors.get(key := (id(frame), id(code), offset)):
        monitor.handle_event(frame, key)
    return None if monitor or offset in _event_offsets.get(code, ()) else sys.monitoring.DISABLE


@lru_cache(maxsize=64)
def _analyze_statement(
    code: CodeType, loop_offset: int, may_be_exhausted: bool
) -> tuple[dict[int, _Event], list[str]]:
    """Return the events of the `for` statement at `loop_offset` by offset, and the names of its variables.

    Exception handlers are not traversed, since a `break` in one follows a step that failed.
    """
    while dis.opname[code.co_code[loop_offset]] == "CACHE":  # where Python 3.12 points during a generator
        loop_offset -= 2
    if dis.opname[code.co_code[loop_offset]] != "FOR_ITER":
        return {}, []
    instructions = list(dis.get_instructions(code))
    indexes = {instruction.offset: index for index, instruction in enumerate(instructions)}
    head = indexes[loop_offset]
    successors: dict[int, list[int]] = {head: []}  # of each instruction in the body. An exit has none.
    exits, pending = [], [(head + 1, 1)]  # an index, and the number of stack items above the iterator
    while pending:
        index, depth = pending.pop()
        if index in successors:
            continue
        instruction, successors[index] = instructions[index], []
        name, opcode, argument = instruction.opname, instruction.opcode, instruction.arg
        if (name in ("POP_TOP", "POP_ITER") and not depth) or (name == "SWAP" and (argument or 0) > depth):
            exits.append(index)
            continue
        for is_jump in (True, False):
            if opcode in dis.hasjrel if is_jump else not name.startswith(_TERMINATORS):
                successors[index].append(indexes[instruction.argval] if is_jump else index + 1)
                pending.append(
                    (successors[index][-1], depth + dis.stack_effect(opcode, argument, jump=is_jump))
                )

    target = list(
        takewhile(lambda each: each.opname.startswith(_TARGET_OPERATIONS), instructions[head + 1 :])
    )
    body = [index for index in sorted(successors) if index > head + len(target) and index not in exits]
    statements = [index for index in body if instructions[index].opname.startswith(_STATEMENT_ENDS)]
    branches = [index for index in body if instructions[index].opname.startswith("POP_JUMP")]

    def leads_to_head(index: int) -> bool:
        is_jump = instructions[index].opname.startswith(_JUMP_OPERATIONS)
        return index == head or (is_jump and leads_to_head(successors[index][0]))

    def locate_exit(index: int) -> LoopExit:
        *earlier, condition = [branch for branch in branches if branch < index] or [index]
        start = max(each for each in (head, *statements, *earlier) if each < condition)
        has_alternative = any(successors[branch][0] > condition for branch in earlier)  # as with `or`
        is_time_limit = _reads_clock(instructions[start + 1 : condition]) and not has_alternative
        return LoopExit(
            has_begun=any(each < condition for each in statements),
            has_ended=is_time_limit and any(map(leads_to_head, successors[condition])),
            is_launch_limit=is_time_limit and _calls_only_loggers(instructions[condition:index]),
        )

    events: dict[int, _Event] = {index: locate_exit(index) for index in exits}
    if may_be_exhausted:
        end = indexes[instructions[head].argval] + (2 if sys.version_info[:2] == (3, 13) else 1)
        events |= {head + len(target): "enter_body", end: "exhaust"}
        events |= {} if _HAS_POP_ITER else {head: "fetch"}
    targets = [name for each in target for name, is_read in iter_variable_accesses(each) if not is_read]
    return {instructions[index].offset: event for index, event in events.items()}, targets


def _reads_clock(instructions: list[dis.Instruction]) -> bool:
    pairs = pairwise(each for each in instructions if each.opname != "PUSH_NULL")
    return any(load.argval in _CLOCK_NAMES and (call.opname, call.arg) == ("CALL", 0) for load, call in pairs)


def _calls_only_loggers(instructions: list[dis.Instruction]) -> bool:
    """Any other call, such as an evaluation, may change the state or draw random numbers."""
    call_count = sum(each.opname.startswith("CALL") for each in instructions)
    return call_count <= sum(each.argval in _LOG_NAMES for each in instructions)
