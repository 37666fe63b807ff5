"""Rewrite a traced `__getitem__`, so that what it does before its first draw can be skipped.

The statements before the cut are its head. A run of them becomes a segment, which either runs and saves the variables
that are read later, or loads those. A statement whose result cannot be stored, such as an open file, runs every time.
"""

import ast
import copy
import inspect
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from speedtune.reuse.liveness import blocks_of, changed_by, names_in, needed_before, needed_later, set_by
from speedtune.reuse.syntax import RUN, Block, routed, statements, turn
from speedtune.reuse.table import LARGE
from speedtune.reuse.trace import Seen, Traced

_SECONDS_A_SEGMENT = 10e-6
_SECONDS_A_BYTE, _SECONDS_A_MAPPED_BYTE = 0.3e-9, 0.05e-9


@dataclass(frozen=True)
class Cut:
    """What is kept of one kind of dataset. With no functions, it is the whole sample."""

    functions: Mapping[int, tuple[types.CodeType, types.CodeType]] = field(default_factory=dict)
    """By the place from which each is called: its code, and the rewritten one. `__getitem__` is at 0."""
    heads: Mapping[types.CodeType, types.CodeType] = field(default_factory=dict)
    """For each, code that holds its head alone."""
    where: str = ""
    """The file and line at which the head ends."""


def heads_of(cuts: Iterable[Cut]) -> dict[types.CodeType, types.CodeType]:
    """A function that is cut in several ways counts in full."""
    heads: dict[types.CodeType, types.CodeType] = {}
    for code, head in (pair for cut in cuts for pair in cut.heads.items()):
        heads[code] = head if heads.get(code, head) == head else code
    return heads


def reading_seconds(size: float) -> float:
    """About what it takes to get this many bytes of values from a table."""
    return _SECONDS_A_SEGMENT + min(size, LARGE) * _SECONDS_A_BYTE + size * _SECONDS_A_MAPPED_BYTE


@dataclass
class _Done:
    """A block as it is rewritten."""

    body: Block
    head: Block
    needed: set[str]
    """The variables that it reads when its segments are loaded."""
    gain: float = 0.0
    """Seconds that loading saves."""
    segments: int = 0
    callees: dict[int, tuple[Traced, "_Done"]] = field(default_factory=dict)

    def put_after(self, earlier: "_Done") -> None:
        self.body[:0], self.head[:0], self.needed = earlier.body, earlier.head, earlier.needed
        self.add(earlier)

    def add(self, inner: "_Done") -> None:
        self.gain, self.segments = self.gain + inner.gain, self.segments + inner.segments
        self.callees |= inner.callees


class Cutter:
    def __init__(self, root: Traced, seen: Mapping[ast.stmt, Seen]) -> None:
        self._root, self._seen = root, seen
        self._statements = [(traced, node) for traced, node in root.walk() if node in seen]
        self._numbers = {node: number for number, (_, node) in enumerate(self._statements)}
        self._ends = {
            node: max(self._numbers.get(each, 0) for _, each in traced.walk([node]))
            for traced, node in self._statements
        }

    def __len__(self) -> int:
        """The most statements that a head can have."""
        return len(self._statements)

    @property
    def seconds(self) -> float:
        """What a sample takes, as far as it was traced."""
        return sum(self._seen[node].seconds for node in self._root.source.body if node in self._seen)

    def where(self, number: int) -> str:
        """Of this statement. For one in a library, of the user's that calls it."""
        number = min(number, len(self) - 1)
        around = [(traced, node) for traced, node in self._statements[: number + 1] if self._ends[node] >= number]
        traced, node = ([pair for pair in around if pair[0].source.is_users] or around)[-1]
        return traced.source.where(node)

    def first_draw(self) -> str | None:
        drawing = [self._numbers[node] for _, node in self._statements if self._seen[node].draws]
        return self.where(drawing[-1]) if drawing else None

    def gain(self, limit: int) -> float:
        return self._rewritten(limit).gain

    def cut(self, limit: int) -> Cut:
        """With at most this many statements in the head."""
        done = self._rewritten(limit)
        functions, heads = {}, dict[types.CodeType, types.CodeType]()
        for place, (traced, each) in {0: (self._root, done), **done.callees}.items():
            source = traced.source
            functions[place] = source.code, source.compile(each.body)
            heads[source.code] = source.code if source.code in heads else source.compile(each.head)
        return Cut(functions, heads, self.where(limit))

    def _rewritten(self, limit: int) -> _Done:
        self._limit = limit
        return self._block(self._root, self._root.source.body, set())

    def _is_fixed(self, node: ast.stmt) -> bool:
        return node in self._seen and not self._seen[node].draws and self._ends[node] < self._limit

    def _block(self, traced: Traced, block: Block, needed: set[str]) -> _Done:
        stop = next((place for place, node in enumerate(block) if not self._is_fixed(node)), len(block))
        head, tail = block[:stop], block[stop:]
        if tail and tail[0] in traced.turns:  # the turns that are left go back into one loop
            loop, start = traced.turns[tail[0]]
            tail = [turn(loop, start, None), *(node for node in tail if traced.turns.get(node, (None,))[0] is not loop)]
        elif tail and self._numbers.get(tail[0], self._limit) < self._limit:
            head.append(tail.pop(0))
        done = _Done(tail, [], needed_before(tail, needed))
        while head:
            needed = done.needed | traced.source.always_needed
            done.put_after(self._segment(traced, head, needed) or self._live(traced, head.pop(), needed))
        return done

    def _segment(self, traced: Traced, head: Block, needed: set[str]) -> _Done | None:
        """Takes the longest run that can be kept off the end of `head`."""
        seen, needed = self._seen[head[-1]], needed & traced.source.variables
        carried = needed & seen.foreign | {name for pair in seen.overlaps if pair <= needed for name in pair}
        run: Block = []
        while head and self._can_keep(head[-1], carried, seen.streams & needed):
            run.insert(0, head.pop())
        if not run:
            return None
        saved = sorted(needed - carried)
        gain = sum(self._seen[node].seconds for node in run) - reading_seconds(
            sum(seen.costs.get(name, 0) for name in saved)
        )
        number, values = self._numbers[run[0]], f"{RUN}_values"
        lines = [
            f"if ({values} := {RUN}.begin({number})) is None:",
            f" BODY\n {RUN}.save(locals(), {saved})\nelse:\n pass",
            # These may still be passed to a function that will not read them.
            *(f" {name} = None" for name in sorted(set().union(*map(set_by, run)) & traced.source.variables - needed)),
            *(f" if {name!r} in {values}: {name} = {values}[{name!r}]" for name in saved),
        ]
        return _Done(statements("\n".join(lines), run[0], BODY=run), run, carried, gain, 1)

    def _can_keep(self, node: ast.stmt, carried: set[str], streams: set[str]) -> bool:
        if not self._is_fixed(node) or any(isinstance(each, ast.Return) for each in ast.walk(node)):
            return False
        return carried.isdisjoint(set_by(node) | changed_by(node)) and streams.isdisjoint(names_in([node]))

    def _live(self, traced: Traced, node: ast.stmt, needed: set[str]) -> _Done:
        """A statement that runs every time, though parts of it may be kept."""
        if node in traced.callees and (done := self._call(traced.callees[node], node, needed)):
            return done
        if not (blocks := blocks_of(node)):
            return _Done([node], [node] * self._is_fixed(node), needed_before([node], needed))
        body, head = copy.copy(node), copy.copy(node)
        done = _Done(
            [body], [head], names_in([*getattr(node, "items", ()), *filter(None, [getattr(node, "test", None)])])
        )
        later = needed_later(node, needed)
        for name, block in blocks.items():
            inner = self._block(traced, block, later)
            setattr(body, name, inner.body)
            setattr(head, name, inner.head or statements("pass", node))
            done.needed |= inner.needed
            done.add(inner)
        if isinstance(node, ast.If) and not node.orelse:
            done.needed |= needed
        if isinstance(head, ast.Try):
            done.needed |= later
            done.head = [head] if self._is_fixed(node) else head.body
        return done

    def _call(self, callee: Traced, node: Any, needed: set[str]) -> _Done | None:
        inner, place = self._block(callee, callee.source.body, set()), self._numbers[node] + 1
        if not (inner.head and (called := routed(node, place))):
            return None
        unread = self._unread_arguments(node, inner.needed | callee.source.always_needed)
        read = [each for each in ast.walk(node.value) if isinstance(each, ast.Name) and each not in unread]
        done = _Done([called], [node], needed_later(node, needed) | names_in(read), callees={place: (callee, inner)})
        done.add(inner)
        return done

    def _unread_arguments(self, node: Any, read: set[str]) -> list[ast.expr]:
        call, callee = node.value, self._seen[node].callee
        assert callee is not None
        given = call.args if isinstance(call, ast.Call) else [call.slice]
        keywords = {each.arg: each.value for each in getattr(call, "keywords", ())}
        unread: list[ast.expr] = []
        if None not in keywords and not any(isinstance(each, ast.Starred) for each in given):
            with suppress(TypeError):
                signature = inspect.signature(callee[0], follow_wrapped=False)
                for name, value in signature.bind(*[None] * callee[1], *given, **keywords).arguments.items():
                    parts = (
                        value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
                    )
                    unread += [] if name in read else [each for each in parts if isinstance(each, ast.Name)]
        return unread
