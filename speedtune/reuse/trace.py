"""Run a `__getitem__` a statement at a time, to see where it first draws and what its variables hold until then."""

import ast
import copy
import functools
import io
import time
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from speedtune.errors import UnsupportedError
from speedtune.reuse.draws import Draws
from speedtune.reuse.liveness import blocks_of, needed_before, needed_later
from speedtune.reuse.syntax import (
    RUN,
    Block,
    CannotCut,
    Source,
    function_behind,
    is_loop_over_steps,
    routed,
    statements,
    turn,
    with_code,
    with_steps,
)
from speedtune.reuse.values import Memory, Values, overlapping

_DEEPEST = 6
_MOST_TURNS = 32
_STEP_LISTS = (list, tuple, torch.nn.Sequential, torch.nn.ModuleList)


@dataclass
class Seen:
    """Of one statement, over all runs in which nothing was drawn before it."""

    seconds: float = 0.0
    draws: bool = False
    foreign: set[str] = field(default_factory=set)
    """The variables that afterwards hold what cannot be stored, or what others hold too."""
    streams: set[str] = field(default_factory=set)
    """Of those, the ones that change by being read."""
    overlaps: set[frozenset[str]] = field(default_factory=set)
    costs: dict[str, int] = field(default_factory=dict)
    """The most bytes that each other variable takes."""
    callee: tuple[types.FunctionType, int] | None = None
    """The function that it calls, and how many arguments come before its own."""
    turns: int = 0
    """For a loop over a list."""


class Traced:
    """A function, with those that it calls at its first draw."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function, self.source = function, Source(function)
        self.callees: dict[ast.stmt, Traced] = {}
        self.turns: dict[ast.stmt, tuple[ast.For, int]] = {}
        """The statements that stand for a loop's turns from the given one on."""

    def walk(self, block: Block | None = None) -> Iterator[tuple["Traced", ast.stmt]]:
        """Every statement, before those inside it and those that it calls."""
        for node in self.source.body if block is None else block:
            yield self, node
            for inner in blocks_of(node).values():
                yield from self.walk(inner)
            if node in self.callees:
                yield from self.callees[node].walk()


class Tracer:
    def __init__(self, draws: Draws, values: Values) -> None:
        self._draws, self._values = draws, values
        self.seen: dict[ast.stmt, Seen] = {}
        self._places: list[tuple[Traced, ast.stmt, set[str]]] = []
        """By number: each statement, and the variables that are read after it."""
        self._codes: dict[Traced, types.CodeType] = {}

    def trace(self, samples: Sequence[tuple[Any, Any]]) -> Traced:
        """`samples` are datasets of one class, each with an index. Raises `CannotCut`."""
        if (found := function_behind(samples[0][0].__getitem__)) is None:
            raise CannotCut("it is not written in Python")
        root = Traced(found[0])
        for some in (samples[:1], samples):
            self._observe(root, some)
            while self._go_deeper(root, root.source.body, _DEEPEST):
                self._observe(root, some)
        return root

    def _go_deeper(self, traced: Traced, block: Block, depth: int) -> bool:
        """Open up the calls and loops in which the first draw was made."""
        node = next((each for each in block if each in self.seen and self.seen[each].draws), None)
        if node is None:
            return False
        seen = self.seen[node]
        if node in traced.callees:
            return self._go_deeper(traced.callees[node], traced.callees[node].source.body, depth - 1)
        if isinstance(node, ast.For) and 0 < seen.turns <= _MOST_TURNS and node not in traced.turns:
            turns = [turn(node, start, start + 1 if start < seen.turns else None) for start in range(seen.turns + 1)]
            traced.turns |= {each: (node, start) for start, each in enumerate(turns)}
            block[block.index(node) : block.index(node) + 1] = turns
            return True
        if (
            seen.callee and depth and seen.callee[0].__module__ != "random"
        ):  # which only checks its arguments, and draws
            with suppress(CannotCut):
                traced.callees[node] = Traced(seen.callee[0])
                return True
        return any([self._go_deeper(traced, inner, depth) for inner in blocks_of(node).values()])  # noqa: C419

    def _observe(self, root: Traced, samples: Sequence[tuple[Any, Any]]) -> None:
        self.seen, self._places, self._codes = {}, [], {}
        for dataset, index in samples:
            # What is the very same in two runs belongs to the dataset. Only the second run is timed.
            self._earlier: dict[tuple[ast.stmt, str], Memory] = {}
            for self._weight in (0.0, 1 / len(samples)):
                self._state, self._has_drawn, self._overhead = self._draws.state(), False, 0.0
                self._open: list[tuple[Seen, float, list[Memory]]] = []
                self._twin(root, dataset.__getitem__)(index)
        del self._earlier

    def _twin(self, traced: Traced, callee: Any) -> Any:
        if (found := function_behind(callee)) is None or found[0].__code__ is not traced.source.code:
            return callee
        began = time.perf_counter()
        if traced not in self._codes:
            source = traced.source
            self._codes[traced] = source.compile(self._watched(traced, source.body, source.always_needed))
        self._overhead += time.perf_counter() - began
        return functools.partial(with_code(found[0], self._codes[traced], self), *found[1])

    def _watched(self, traced: Traced, block: Block, needed: set[str]) -> Block:
        done: Block = []
        for node in reversed(block):
            number, inner = len(self._places), copy.copy(node)
            self._places.append((traced, node, needed | traced.source.always_needed))
            for name, part in blocks_of(node).items():
                setattr(inner, name, self._watched(traced, part, needed_later(node, needed)))
            if isinstance(node, ast.For) and is_loop_over_steps(node):
                inner = with_steps(node, f"{RUN}.counted({number}, STEPS)")
            text = f"{RUN}.before({number}, locals())\ntry:\n BODY\nfinally:\n {RUN}.after({number}, locals())"
            done[:0] = statements(text, node, BODY=[routed(inner, number) or inner])
            needed = needed_before([node], needed)
        return done

    # What follows is called by the watched code.

    def before(self, number: int, variables: dict[str, Any]) -> None:
        began = time.perf_counter()
        traced, node, needed = self._places[number]
        if self._check_draws():
            return
        outlast = needed_later(node, needed) & variables.keys() if node in traced.callees else ()
        memories = [Memory.of(variables[name]) for name in outlast]
        self._overhead += time.perf_counter() - began
        self._open.append((self.seen.setdefault(node, Seen()), time.perf_counter() - self._overhead, memories))

    def after(self, number: int, variables: dict[str, Any]) -> None:
        began = time.perf_counter()
        if self._check_draws():
            return
        traced, node, needed = self._places[number]
        seen, since, _ = self._open.pop()
        seen.seconds += self._weight * (began - self._overhead - since)
        callers = [memory for _, _, memories in self._open for memory in memories]
        memories = {name: Memory.of(variables[name]) for name in needed & traced.source.variables & variables.keys()}
        for name, memory in memories.items():
            others = [*callers, self._earlier.get((node, name), Memory({}, {}))]
            self._earlier[node, name] = memory
            if isinstance(variables[name], Iterator | io.IOBase):
                seen.streams.add(name)
            try:
                if name in seen.foreign or any(map(memory.overlaps, others)):
                    raise UnsupportedError
                seen.costs[name] = max(seen.costs.get(name, 0), self._values.cost(variables[name]))
            except UnsupportedError:
                seen.foreign.add(name)
        seen.overlaps |= overlapping(memories, seen.foreign)
        self._overhead += time.perf_counter() - began

    def _check_draws(self) -> bool:
        if not self._has_drawn and self._draws.state() != self._state:
            self._has_drawn = True
            for seen, _, _ in self._open:
                seen.draws = True
        return self._has_drawn

    def callee(self, number: int, callee: Any) -> Callable[..., Any]:
        traced, node, _ = self._places[number]
        if self._has_drawn:
            return callee
        if self.seen[node].callee is None and (found := function_behind(callee)):
            self.seen[node].callee = found[0], len(found[1])
        return self._twin(traced.callees[node], callee) if node in traced.callees else callee

    def counted(self, number: int, steps: Any) -> Any:
        if not self._has_drawn and type(steps) in _STEP_LISTS:
            self.seen[self._places[number][1]].turns = len(steps)
        return steps

    def turns(self, steps: Any, start: int, stop: int | None) -> list[Any]:
        return list(steps)[start:stop]
