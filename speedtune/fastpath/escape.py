"""Analyse the callers' bytecode to see whether a result escapes, so that it is lazy only where no caller could tell."""

import dis
from collections.abc import Callable, Iterator
from functools import wraps
from types import CodeType, FrameType
from typing import Any

from speedtune.system.torch_internals import FETCH_MODULE

Marks = tuple[frozenset[int], frozenset[str]]
"""Marks say where the value, or a container of it, is: at which depths from the stack's top, and in which locals."""

_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX", "BINARY_SUBSCR", "BINARY_OP"}
_READ_NOTHING = {"NOP", "RESUME", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN", "PUSH_NULL", "LOAD_CONST", "LOAD_SMALL_INT"}
_READ_NOTHING |= {"LOAD_GLOBAL", "LOAD_DEREF", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_READ_THE_TOP = {"LOAD_ATTR", "LOAD_METHOD", "TO_BOOL", "FOR_ITER", "END_FOR", "POP_ITER", "UNPACK_SEQUENCE"}
_GIVE_ONE = _CALLS | {
    "COMPARE_OP",
    "IS_OP",
    "CONTAINS_OP",
    "BUILD_SLICE",
    "BINARY_SLICE",
    "UNARY_NOT",
    "UNARY_NEGATIVE",
}
_DISPLAYS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}
_NEVER_GO_ON = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}
_NEVER_GO_ON |= {"JUMP_BACKWARD_NO_INTERRUPT"}
SEE_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "currentframe", "_getframe"}
SEE_LOCALS |= {"evaluate", "query"}  # numexpr and pandas look up names in their caller's frame.
_CALL_IN_C = {"map", "filter", "starmap", "reduce", "accumulate", "next", "__next__", "islice", "sorted"}
"""These can pass one function's result to another from C, with no Python frame to analyse."""

PASS_ON: set[tuple[str, str]] = set()
"""Adapters list here, by module and name, the functions that pass on a sample's values without inspecting them."""


class _Escapes(Exception):
    """The analysis raises this when code may inspect the value."""


def _by_position(analyse: Callable[[FrameType], bool]) -> Callable[[FrameType], bool]:
    """Cache an analysis for each call site. Hashing a code object is slow, so the key uses its `id`."""
    answers: dict[tuple[int, int], tuple[bool, CodeType]] = {}

    @wraps(analyse)
    def remembered(frame: FrameType) -> bool:
        if (answer := answers.get(key := (id(frame.f_code), frame.f_lasti))) is None:
            answer = answers[key] = analyse(frame), frame.f_code
        return answer[0]

    return remembered


def _from_the_call(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    """Return a frame's instructions, and the index of the one after its call, or 0 if it is not in a call."""
    instructions = list(dis.get_instructions(frame.f_code))
    at = max(index for index, each in enumerate(instructions) if each.offset <= frame.f_lasti)
    return instructions, at + 1 if instructions[at].opname in _CALLS else 0


@_by_position
def discards(frame: FrameType) -> bool:
    """Return whether a frame discards the result of the call that it is making."""
    instructions, following = _from_the_call(frame)
    return bool(following) and instructions[following].opname == "POP_TOP"


def only_returned(frame: FrameType | None, fetcher: CodeType | None) -> bool:
    """Return whether every frame up to torch's fetcher only returns the call's result, alone or in a new container."""
    while frame is not None and frame.f_globals.get("__name__") != FETCH_MODULE:
        if not _only_returns(frame):
            return False
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__name__") == FETCH_MODULE:
        frame = frame.f_back
    return frame is not None and frame.f_code is fetcher


@_by_position
def _only_returns(frame: FrameType) -> bool:
    code = frame.f_code
    if (frame.f_globals.get("__name__"), code.co_name) in PASS_ON:
        return True
    instructions, start = _from_the_call(frame)
    if not start or (SEE_LOCALS | _CALL_IN_C).intersection(code.co_names):
        return False
    index_of = {each.offset: index for index, each in enumerate(instructions)}
    handlers: Any = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting: list[tuple[int, Marks]] = [(start, (frozenset({0}), frozenset()))]
    seen = set(waiting)
    try:
        while waiting:
            at, marks = waiting.pop()
            offset = instructions[at].offset
            caught = [
                (each.target, (frozenset[int](), marks[1])) for each in handlers if each.start <= offset < each.end
            ]
            for target, after in (*_successors(instructions[at], marks), *caught):
                state = (at + 1 if target is None else index_of[target], after)
                if any(after) and state not in seen:
                    seen.add(state)
                    waiting.append(state)
    except _Escapes:
        return False
    return True


def _successors(instruction: dis.Instruction, marks: Marks) -> Iterator[tuple[int | None, Marks]]:
    """Yield each offset at which execution may continue (None for the next instruction), with the marks there."""
    if instruction.opname not in _NEVER_GO_ON:
        yield None, _after(instruction, marks, jumps=False)
    elif instruction.opname in ("RAISE_VARARGS", "RERAISE") and 0 in marks[0]:
        raise _Escapes
    if instruction.opcode in dis.hasjrel:
        yield instruction.argval, _after(instruction, marks, jumps=True)


def _after(instruction: dis.Instruction, marks: Marks, *, jumps: bool) -> Marks:
    name, argument, (stack, names) = instruction.opname, instruction.arg or 0, marks
    if "FAST" in name:
        return _after_locals(instruction, marks)
    if not stack:
        return marks
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
    if name == "SWAP":
        return frozenset({0: argument - 1, argument - 1: 0}.get(depth, depth) for depth in stack), names
    if name == "POP_TOP":
        return frozenset(depth - 1 for depth in stack if depth), names
    if name == "LIST_APPEND":
        return frozenset(depth - 1 if depth else argument - 1 for depth in stack), names
    if name in _DISPLAYS:
        if name == "BUILD_MAP" and any(depth % 2 for depth in stack if depth < 1 - effect):
            raise _Escapes
        return frozenset(max(0, depth + effect) if effect <= 0 else depth + 1 for depth in stack), names
    if min(stack) < _operands(name, effect):
        raise _Escapes
    return frozenset(depth + effect for depth in stack), names


def _operands(name: str, effect: int) -> int:
    """Return how many values at the top of the stack an instruction reads."""
    if name in _READ_NOTHING:
        return 0
    if name in _READ_THE_TOP or name.startswith("POP_JUMP"):
        return max(1, -effect)
    if name in _GIVE_ONE:
        return 1 - effect
    if name == "PRECALL":
        return -effect
    raise _Escapes


def _after_locals(instruction: dis.Instruction, marks: Marks) -> Marks:
    """Follow loads and stores of locals. From Python 3.13 on, one instruction may hold two of them."""
    stack, names = marks
    verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    variables = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    for verb, variable in zip(verbs, variables, strict=True):
        if verb == "LOAD":
            stack = frozenset({depth + 1 for depth in stack} | ({0} if variable in names else set()))
        elif verb == "STORE":
            names = names | {variable} if 0 in stack else names - {variable}
            stack = frozenset(depth - 1 for depth in stack if depth)
    return stack, names
