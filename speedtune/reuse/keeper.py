"""Make samples from what is kept of them, and keep that of the others.

An entry holds the stamps of the files that were read, and the values that each segment saved.
"""

import functools
import json
import operator
import struct
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from speedtune.engines.deferred.calls import here
from speedtune.engines.deferred.renderer import Renderer
from speedtune.errors import UnsupportedError
from speedtune.identity.fingerprint import code_key
from speedtune.reuse.cut import Cut
from speedtune.reuse.draws import Draws
from speedtune.reuse.files import FileLog, stamp
from speedtune.reuse.inputs import Inputs
from speedtune.reuse.parts import kind_of, read_plainly
from speedtune.reuse.syntax import function_behind, with_code
from speedtune.reuse.table import Table, join, key_for, split
from speedtune.reuse.values import Values, same
from speedtune.samples.records import unpack_stacked
from speedtune.system.spot_checks import Alarm, SpotCheck

_NUMBER = struct.Struct("<I")
_WHOLE = 2**32 - 1
"""The number of a segment that is a whole sample."""


class Mismatch(BaseException):
    """The code has taken another way than when its values were saved. The user's `except` clauses let this pass."""


class _Segment(NamedTuple):
    number: int
    record: Any
    notes: Any


class Keeper:
    def __init__(self, cuts: Mapping[str, Cut], values: Values, alarm: Alarm) -> None:
        self._cuts, self._values, self._alarm = cuts, values, alarm
        self._renderer: Renderer | None = None
        self.draws, self.log, self.check = Draws(), FileLog(), SpotCheck()
        self._table: Table | None = None
        self._twins: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.is_in_a_segment = False
        """While it is, the code's reads and steps are left as they are, since their result will be kept."""
        self.on_segment: Callable[[bool], None] | None = None
        """Is told when one begins and ends."""
        self._rewriting = [code_key(code) for cut in cuts.values() for _, code in cut.functions.values()]
        """Another rank or run may have cut elsewhere, or need other variables."""
        self._to_load: list[_Segment] | None = None
        self._saved: list[_Segment] | None = None
        self._stamps: dict[str, str | None] = {}
        self.hits = 0
        self.may_stack = any(not cut.functions for cut in cuts.values())

    def _in_a_segment(self, has_begun: bool) -> None:
        if has_begun == self.is_in_a_segment:
            return
        if self.on_segment:
            self.on_segment(has_begun)
        self._renderer, here.renderer = (here.renderer, None) if has_begun else (None, self._renderer)
        self.is_in_a_segment = has_begun

    def use(
        self, table: Table | None, parts: Sequence[Any], inputs: Inputs, version: object, files: Sequence[str]
    ) -> None:
        """From now on. `version` stands for the inputs, and `files` are those that the dataset holds open."""
        self._table, self._version, self._files = table, (version, self._rewriting), list(files)
        self._parts = {id(part): (number, part, self._cuts.get(kind_of(part))) for number, part in enumerate(parts)}
        self._slots, self._is_new = inputs.slots(), True
        self.draws.watch(list(inputs.generators.values()))
        self._twins.clear()

    def stop(self) -> None:
        self._table = None

    def has_changed(self) -> bool:
        """Whether one of its inputs has been set since the last look."""
        return self._table is not None and self._slots.changed() is not None

    def begin_batch(self) -> None:
        stamps = list(map(stamp, self._files)) if self._table else []
        self._salt = None if self._table is None or None in stamps else key_for(self._version, stamps)

    def _key(self, part: Any, index: Any) -> bytes | None:
        number, _, cut = self._parts.get(id(part), (0, None, None))
        plain = _plain(index) if cut and self._salt and self._table else None
        return None if plain is None else key_for(self._salt, number, plain)

    def _find(self, key: bytes | None) -> list[_Segment] | None:
        if not (key and self._table) or (entry := self._table.get(key)) is None:
            return None
        stamps, *rest = split(entry)
        if len(stamps) and any(stamp(path) != known for path, known in json.loads(bytes(stamps))):
            return None
        return [_Segment(_NUMBER.unpack(rest[at])[0], rest[at + 1], rest[at + 2]) for at in range(0, len(rest), 3)]

    def _put(self, entries: Sequence[tuple[bytes | None, Mapping[str, str | None], list[_Segment]]]) -> None:
        if self._table:
            steady = [
                (key, _entry(stamps, each)) for key, stamps, each in entries if key and None not in stamps.values()
            ]
            self._table.put_all(steady)

    def stacked(self, places: Sequence[tuple[Any, Any]]) -> Any:
        """What `default_collate` gives for these parts' samples, if all are kept whole and alike. Otherwise None."""
        records = []
        for part, index in places if not self.check.is_due else ():
            found = self._find(self._key(part, index))
            if not found or found[0].number != _WHOLE or len(found[0].notes):
                return None
            records.append(found[0].record)
        return unpack_stacked(records, self._values.classes) if records else None

    def read(self, part: Any, indices: list[Any], at_once: bool) -> Any:
        cut = self._parts.get(id(part), (0, None, None))[2] if self._table and self._salt else None
        if cut is None or (at_once and cut.functions):
            return read_plainly(part, indices, at_once)
        if cut.functions:
            return [self._cut_sample(cut, part, index) for index in indices]
        return self._whole_samples(part, indices, at_once)

    def _whole_samples(self, part: Any, indices: list[Any], at_once: bool) -> list[Any]:
        keys = [self._key(part, index) for index in indices]
        kept = {place: found for place, key in enumerate(keys) if (found := self._find(key))}
        if kept and self.check.is_due:
            with self.check.running():
                place = list(kept)[time.monotonic_ns() // 1000 % len(kept)]  # no generator may be drawn from
                self._in_a_segment(True)  # as when it was kept, with no engine to round it
                try:
                    fresh = read_plainly(part, [indices[place]], at_once)[0]
                finally:
                    self._in_a_segment(False)
            if not same(fresh, self._restore(kept[place][0])):
                self._alarm.ring(
                    f"sample {indices[place]!r} of {type(part).__name__} differs from the one that was kept"
                )
        self.hits += len(kept)
        samples = {place: self._restore(found[0]) for place, found in kept.items()}
        missing = [place for place in range(len(indices)) if place not in kept]
        if missing and (self._table is None or self._table.is_full):
            samples |= zip(missing, read_plainly(part, [indices[place] for place in missing], at_once), strict=True)
        elif missing:
            samples |= zip(
                missing, self._keep_whole(part, [(keys[at], indices[at]) for at in missing], at_once), strict=True
            )
        return [samples[place] for place in range(len(indices))]

    def _keep_whole(self, part: Any, wanted: list[tuple[bytes | None, Any]], at_once: bool) -> list[Any]:
        """Looking at the generators takes a while, so that is done once for all. One draw leaves them all for later."""
        samples, entries = [], []
        self._start()
        self._in_a_segment(True)
        try:
            for group in [wanted] if at_once else [[each] for each in wanted]:
                self.log.stamps = stamps = dict[str, str | None]()
                made = read_plainly(part, [index for _, index in group], at_once)
                self.log.stamps = None
                for (key, _), sample in zip(group, made, strict=True):
                    samples.append(sample)
                    with suppress(UnsupportedError):
                        entries.append((key, stamps, [_Segment(_WHOLE, *self._values.store(sample, is_final=True))]))
        finally:
            self.log.stamps = None
            self._in_a_segment(False)
        if self._is_still_fixed():
            self._put(entries)
        return samples

    def _start(self) -> None:
        self._began = self.draws.state(), len(sys.modules)

    def _is_still_fixed(self) -> bool:
        """A dataset may set itself up on first use. An import opens files that have nothing to do with the sample."""
        has_changed, is_new, self._is_new = self.has_changed(), self._is_new, False
        if has_changed and not is_new:
            self.stop()
        return self._table is not None and not has_changed and self._began == (self.draws.state(), len(sys.modules))

    def _restore(self, segment: _Segment) -> Any:
        return self._values.restore(segment.record, segment.notes)

    def _cut_sample(self, cut: Cut, part: Any, index: Any) -> Any:
        if self.has_changed():
            self.stop()
        found = self._find(key := self._key(part, index))
        if not (key and self._table) or (found is None and self._table.is_full):
            return part[index]
        self._cut = cut
        if found is None:
            sample = self._record(part, index)
            if self._saved:
                self._put([(key, self._stamps, self._saved)])
        elif self.check.is_due:
            with self.check.running():
                sample = self._record(part, index)
            if self._saved is not None and not self._agree(self._saved, found):
                self._alarm.ring(
                    f"what {type(part).__name__} does before {cut.where} gave another result for {index!r}"
                )
        else:
            self._to_load, self._saved = found[::-1], None
            self.hits += 1
            sample = self.callee(0, part.__getitem__)(index)
            if self._to_load:
                raise Mismatch
        return sample

    def _agree(self, fresh: list[_Segment], kept: list[_Segment]) -> bool:
        if [each.number for each in fresh] != [each.number for each in kept]:
            return False
        if fresh == [(number, bytes(record), bytes(notes)) for number, record, notes in kept]:
            return True
        fresh = [each._replace(record=memoryview(bytearray(each.record))) for each in fresh]
        return same(list(map(self._restore, fresh)), list(map(self._restore, kept)))

    def _record(self, part: Any, index: Any) -> Any:
        self._to_load, self._saved, self._stamps = None, [], {}
        self._start()
        self.log.stamps = {}
        try:
            return self.callee(0, part.__getitem__)(index)
        finally:
            if self.is_in_a_segment:  # an error has ended it
                self._saved = None
            self.log.stamps = None
            self._in_a_segment(False)

    # What follows is called by the rewritten code.

    def begin(self, number: int) -> dict[str, Any] | None:
        """The segment's variables, or None if it is to run."""
        if self._to_load is None:
            self._saved = None if self.is_in_a_segment else self._saved
            self._number = number
            self._in_a_segment(True)
            return None
        if not self._to_load or self._to_load[-1].number != number:
            raise Mismatch
        return self._restore(self._to_load.pop())

    def save(self, variables: dict[str, Any], names: list[str]) -> None:
        saved, self._saved, self._stamps = self._saved, None, dict(self.log.stamps or {})
        if saved is not None and self._is_still_fixed():
            with suppress(UnsupportedError):
                values = {name: variables[name] for name in names if name in variables}
                self._saved = [*saved, _Segment(self._number, *self._values.store(values))]
        self._in_a_segment(False)

    def callee(self, place: int, callee: Any) -> Any:
        original, code = self._cut.functions[place]
        function, before = function_behind(callee) or (None, ())
        if (key := (id(code), id(function))) not in self._twins:
            if function is None or function.__code__ != original:
                if self._to_load is not None:
                    raise Mismatch
                self._saved = None
                return callee
            if len(self._twins) > 1024:  # functions that are made anew for each sample
                self._twins.clear()
            self._twins[key] = function, with_code(function, code, self)
        return functools.partial(self._twins[key][1], *before)

    def turns(self, steps: Any, start: int, stop: int | None) -> Sequence[Any]:
        return list(steps)[start:stop]


def _entry(stamps: Mapping[str, str | None], segments: list[_Segment]) -> bytes:
    parts = [part for number, record, notes in segments for part in (_NUMBER.pack(number), record, notes)]
    return join([json.dumps(list(stamps.items())).encode() if stamps else b"", *parts])


def _plain(index: Any) -> Any:
    """In a form that says all about it when it is written out. None if there is none."""
    if type(index) in (int, str, float, bool):
        return index
    if type(index) in (tuple, list):
        return None if None in (parts := type(index)(map(_plain, index))) else parts
    if getattr(index, "ndim", None) == 0:
        with suppress(TypeError):
            return type(index).__name__, operator.index(index)
    return None
