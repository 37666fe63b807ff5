"""Time one batch by the user's lines, and by the library calls that those make.

It uses Python's trace function, which runs in the batch's own thread. A sampler would need a signal, which the user's
code may use, or a thread, which could keep one of their objects alive for longer.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePosixPath
from time import perf_counter, thread_time
from types import CodeType, FrameType
from typing import Any, NamedTuple

from speedtune.fastpath.escape import SEE_LOCALS
from speedtune.fastpath.reasons import is_the_users, reason_here
from speedtune.system.torch_internals import compiler_skip, set_eval_frame

DECODING, KERNELS = "reading and decoding", "speedtune's kernels and cache"
COLLATION, FETCHING = "collation", "fetching the batch"
_NAMED = {"Encoded.compute": DECODING, "default_collate": COLLATION, "pil_loader": DECODING}
_NAMED |= dict.fromkeys(("render_all", "Pixels.render_to", "Origin.levels"), KERNELS)
_PASSING = {"fetch", "__getitems__", "__iter__", "__next__", "_call_impl", "_wrapped_call_impl", "default_loader"}
_PASSING |= {"<listcomp>", "<genexpr>", "<lambda>", "wrapper"}
_PASSING |= {"_transform", "apply_transform", "_apply_transform", "execute_compose"}
"""These library functions only lead to the calls that are worth naming."""
_HOLDING_STEPS = ("Compose", "Lambda", "OneOf", "RandomApply", "RandomChoice", "RandomOrder", "Sequential")
_MOST_LINES = 200_000
"""After this many lines in one batch, a function's remaining time goes to the line that it is on."""
_MOST_CALL_SECONDS = 2e-6
"""A larger measurement means that the process was interrupted."""
_USERS, _STEP, _PASSES, _OURS, _CALL = range(5)


class Stage(NamedTuple):
    """A library call, if any, and the user's line that it was made from, if any."""

    file: str
    line: int
    call: str


@dataclass
class Trace:
    is_fast: bool
    samples: int
    seconds: dict[Stage, float] = field(default_factory=lambda: defaultdict(float))
    hits: Counter[Stage] = field(default_factory=Counter)
    """This counts what each stage read from the call cache, or left to be read from it later."""
    busy: float = 1.0
    """The thread was running for this share of the time."""


class Tracer:
    """A context manager that fills a trace. It does nothing under a debugger or a coverage tool."""

    def __init__(self, trace: Trace, counts: Counter[str], call_seconds: float | None = None) -> None:
        """Being traced slows each Python call by `call_seconds`, which is taken off. By default it is measured."""
        self._trace, self._counts, self._kinds = trace, counts, dict[int, tuple[int, CodeType]]()
        loop = reason_here("", "")  # A forked worker still has the frames of the user's loop.
        self._stage, self._is_open = Stage(loop.file, loop.line, FETCHING), _PASSES
        self._outer: list[tuple[int, Stage, int]] = []
        self._lines = self._hits = self._calls = 0
        self._last = self._began = self._worked = 0.0
        self._call_seconds = call_seconds

    def __enter__(self) -> None:
        if sys.gettrace() is None:
            self._call_seconds = _call_seconds() if self._call_seconds is None else self._call_seconds
            if skip_code := compiler_skip():
                for method in (self._on_call, self._on_event, self._charge):
                    skip_code(method.__code__)
            self._worked = thread_time()
            self._last = self._began = perf_counter()
            sys.settrace(self._on_call)

    def __exit__(self, *error: object) -> None:
        if is_ours(sys.gettrace()):
            sys.settrace(None)
            self._trace.busy = min(1.0, (thread_time() - self._worked) / (perf_counter() - self._began))
        self._outer.clear()

    def _charge(self) -> None:
        spent = perf_counter() - self._last
        self._trace.seconds[self._stage] += max(spent / 4, spent - self._calls * (self._call_seconds or 0.0))
        self._calls = 0
        if (hits := self._counts.get("hits", 0) + self._counts.get("known", 0)) != self._hits:
            self._trace.hits[self._stage] = self._trace.hits.get(self._stage, 0) + hits - self._hits
            self._hits = hits

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        known = self._kinds.get(id(code))
        self._calls += 1
        if known and self._is_open == _CALL and known[0] != _USERS and code.co_qualname not in _NAMED:
            return None
        self._charge()
        compiler = set_eval_frame(None)
        try:
            kind = known[0] if known else self._kinds.setdefault(id(code), (_kind_of(frame), code))[0]
            entered = self._entered(frame, kind)
        finally:
            set_eval_frame(compiler)
        if entered:
            self._outer.append((id(frame), self._stage, self._is_open))
            (self._stage, self._is_open), frame.f_trace_lines = entered, kind == _USERS
        self._last = perf_counter()
        return self._on_event if entered else None

    def _entered(self, frame: FrameType, kind: int) -> tuple[Stage, int] | None:
        """Return the stage of a new frame and what may name a stage inside it, or None if it is its caller's."""
        code, (file, line, _) = frame.f_code, self._stage
        if kind == _USERS:
            # Python writes a traced function's `locals()` back into it, which could change what it does.
            return (Stage(code.co_filename, code.co_firstlineno, ""), _USERS) if _may_follow(code) else None
        if name := _NAMED.get(code.co_qualname):
            return Stage(file, line, name), _CALL
        if self._is_open == _CALL or kind == _PASSES or (self._is_open == _OURS and kind != _STEP):
            return None
        if kind == _OURS:
            return self._stage, _OURS
        name = code.co_qualname.removesuffix(".__init__")
        if kind == _STEP:
            name = type(frame.f_locals.get("self")).__name__
        if name.endswith(_HOLDING_STEPS) or (code.co_name == "__getitem__" and self._is_open != _USERS):
            return Stage(file, line, name), _PASSES
        if "." not in name and kind != _STEP:
            name = f"{str(frame.f_globals.get('__name__')).partition('.')[0]}'s {name}"
        return Stage(file, line, name), _CALL

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._outer or self._outer[-1][0] != id(frame):  # A generator keeps its trace function.
            return
        self._charge()
        if event == "line":
            self._stage, self._lines = tuple.__new__(Stage, (self._stage[0], frame.f_lineno, "")), self._lines + 1
            frame.f_trace_lines = self._lines < _MOST_LINES
        elif event == "return":
            _, self._stage, self._is_open = self._outer.pop()
            frame.f_trace_lines = True
        self._last = perf_counter()


@cache
def _call_seconds() -> float:
    """Return how much longer a call takes under the tracer, in ordinary library code."""

    def timed() -> float:
        began = perf_counter()
        for _ in range(20):
            PurePosixPath("a", "b.c").with_suffix(".d").parent  # noqa: B018
        return perf_counter() - began

    plain, tracer = min(timed() for _ in range(3)), Tracer(Trace(False, 1), Counter(), 0.0)
    with tracer:
        tracer._is_open = _CALL
        timed()
        tracer._calls = 0
        traced, calls = timed(), tracer._calls
    return min(_MOST_CALL_SECONDS, max(0.0, traced - plain) / max(1, calls))


def is_ours(function: Any) -> bool:
    return type(getattr(function, "__self__", None)) is Tracer


def _may_follow(code: CodeType) -> bool:
    return SEE_LOCALS.isdisjoint(code.co_names)


def _kind_of(frame: FrameType) -> int:
    code = frame.f_code
    if is_the_users(code.co_filename):
        return _USERS
    if str(frame.f_globals.get("__name__")).startswith("speedtune."):
        return _PASSES if code.co_qualname == "ScopedCollate.__call__" else _OURS
    if code.co_name in ("__call__", "forward") and code.co_varnames[:1] == ("self",):
        return _STEP
    return _PASSES if code.co_name in _PASSING or code.co_filename.startswith("<") else _CALL
