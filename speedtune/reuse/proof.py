"""Show on a few samples that reuse gives what the dataset gives, for the same draws."""

import os
import pickle
import random
import signal
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from speedtune.engines.deferred.images import settle_survivors
from speedtune.errors import one_line
from speedtune.reuse.cut import Cut
from speedtune.reuse.draws import Draws
from speedtune.reuse.files import bytes_read
from speedtune.reuse.inputs import Inputs, Surveyor, user_namespaces
from speedtune.reuse.keeper import Keeper, Mismatch
from speedtune.reuse.parts import kind_of, read_plainly
from speedtune.reuse.table import Table
from speedtune.reuse.values import Values, same
from speedtune.system.patches import Patches
from speedtune.system.seeding import seeded
from speedtune.system.spot_checks import Alarm

_LONGEST_SECONDS = 600
_REREADS, _STRAY_BYTES = 4, 400
"""How often a known file may be read over, and what may be read besides."""
_TABLE_ENTRIES, _TABLE_BYTES = 4096, 1 << 40


class Chance:
    """Runs code twice with the same draws, from whichever generator it takes them."""

    def __init__(self, draws: Draws) -> None:
        self.draws, self.patches, self._seeds = draws, Patches([draws.hooks()]), count()

    def twice(self, one: Callable[[], Any], other: Callable[[], Any]) -> tuple[Any, Any]:
        seed, restore = next(self._seeds), self.draws.snapshot()
        with self._seeded(seed):
            first = one()
        restore()
        with self._seeded(seed):
            return first, other()

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        self.draws.entropy = random.Random(seed)
        with self.patches.applied(), seeded(seed):
            yield


def scratch_table(folder: Path) -> Table:
    """In place of the one before."""
    for file in folder.iterdir():
        file.unlink()
    return Table(folder, _TABLE_ENTRIES, _TABLE_BYTES)


class CutProof:
    """For the datasets of one kind. Each answer is a reason against a cut, as the end of a sentence, or None."""

    def __init__(
        self, samples: Sequence[tuple[Any, Any]], at_once: bool, chance: Chance, values: Values, folder: Path
    ) -> None:
        self._samples, self._at_once, self._chance, self._values, self._folder = (
            samples,
            at_once,
            chance,
            values,
            folder,
        )
        self._parts = list({id(part): part for part, _ in samples}.values())
        self.files: dict[str, None] = {}
        """Those that the datasets hold open."""

    def _plain(self, part: Any, index: Any) -> Any:
        return read_plainly(part, [index], self._at_once)[0]

    def unsteadiness(self, cut: Cut) -> str | None:
        """Whether its head reads anything that changes, or whose changes cannot be seen."""
        surveyor = Surveyor(cut.heads)
        if (before := surveyor.survey(self._parts)).doubt:
            return before.doubt
        slots = before.slots()
        for part, index in self._samples:
            self._plain(part, index)
        if surveyor.survey(self._parts).digest == before.digest:
            return None
        return f"it reads {slots.changed() or 'something'}, which changes as samples are made"

    def with_shared_functions_whole(self, cut: Cut) -> Cut:
        """A function that is cut may also be called in full within the head. All of it is then an input."""
        called: set[types.CodeType] = set()
        keeper = self._keeper(cut, Inputs())

        def note(frame: types.FrameType, event: str, argument: Any) -> None:
            if event == "call" and keeper.is_in_a_segment:
                called.add(frame.f_code)

        sys.setprofile(note)
        try:
            for part, index in self._samples if len(cut.heads) > 1 else ():
                keeper.read(part, [index], False)
        finally:
            sys.setprofile(None)
        return replace(cut, heads={code: code if code in called else head for code, head in cut.heads.items()})

    def _keeper(self, cut: Cut, inputs: Inputs) -> Keeper:
        keeper = Keeper({kind_of(self._parts[0]): cut}, self._values, Alarm())
        keeper.use(scratch_table(self._folder), self._parts, inputs, "", [])
        keeper.begin_batch()
        keeper.check.postpone()
        return keeper

    def difference(self, cut: Cut, *, trusts_files: bool) -> str | None:
        """Whether kept values give other samples than the dataset does, in another process and with other draws."""
        inputs = Surveyor(cut.heads).survey(self._parts)
        keeper = self._keeper(cut, inputs)
        patches = Patches([keeper.draws.hooks(), keeper.log.hooks()], user_namespaces(self._parts))

        def kept(part: Any, indices: list[Any]) -> Any:
            with patches.applied():
                return keeper.read(part, indices, self._at_once)

        def compare() -> str | None:
            for part, index in self._samples:
                ours, theirs = self._chance.twice(lambda: kept(part, [index])[0], lambda: self._plain(part, index))  # noqa: B023
                if not same(ours, theirs):
                    return "it gives other results at another time, with the same random numbers"
            return (
                None
                if keeper.hits
                else "its index or what it makes cannot be stored, or it reads a file that keeps changing"
            )

        try:
            for part in self._parts:
                indices = [index for each, index in self._samples if each is part]
                # Together and then alone, since a sample may depend on its batch.
                for some in [indices] if self._at_once else [[index] for index in indices]:
                    with _unknown_reads(keeper) as unknown:
                        kept(part, some)
                    if unknown and not (trusts_files or inputs.files):
                        return "it reads a file in a way that hides which one. With data_version, it is taken to stay"
            settle_survivors()
            self.files |= inputs.files
            return _in_another_process(compare)
        except (Exception, Mismatch) as error:
            return f"it fails when it is rewritten ({one_line(error)})"


@contextmanager
def _unknown_reads(keeper: Keeper) -> Iterator[list[int]]:
    """Gives a list that is filled if the segments read more than the files that they were seen to open."""
    found: list[int] = []
    read, since = 0, 0

    def on_segment(has_begun: bool) -> None:
        nonlocal read, since
        read, since = read + (not has_begun) * max(0, bytes_read() - since - _STRAY_BYTES), bytes_read()

    keeper.on_segment, keeper.log.on_path = on_segment, (paths := set[str]()).add
    try:
        yield found
    finally:
        keeper.on_segment = keeper.log.on_path = None
    if read > _REREADS * sum(os.path.getsize(path) + 8192 for path in paths if os.path.exists(path)):
        found.append(read)


def _in_another_process(work: Callable[[], str | None]) -> str | None:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(_LONGEST_SECONDS)
            try:
                answer = work()
            except (Exception, Mismatch) as error:
                answer = f"it fails when its first part is skipped ({one_line(error)})"
            os.write(writing, pickle.dumps(answer))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        content = pipe.read()
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
    return pickle.loads(content) if content else "it crashes when its first part is skipped"
