"""Find out which of a dataset's work can be done once. It runs the user's code, so it belongs in a worker."""

import time
import weakref
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from speedtune.engines.deferred.batches import settle_tensors
from speedtune.engines.deferred.renderer import Renderer
from speedtune.engines.deferred.tensors import DeferredTensor
from speedtune.errors import UnsupportedError, one_line
from speedtune.reuse.cut import Cut, Cutter, reading_seconds
from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.findings import FIXED, READS, Findings
from speedtune.reuse.inputs import Surveyor
from speedtune.reuse.keeper import Mismatch
from speedtune.reuse.parts import kind_of, parts_of, read_plainly, read_through
from speedtune.reuse.proof import Chance, CutProof, scratch_table
from speedtune.reuse.reuser import Reuser
from speedtune.reuse.syntax import CannotCut
from speedtune.reuse.trace import Tracer
from speedtune.reuse.values import Values, same

_FEWEST, _MOST, _SECONDS = 3, 16, 0.03
"""Samples of each kind: as many as one pass makes in this time. The probe takes about fifteen passes."""
_NEARLY = 0.03
"""A shorter head has fewer inputs, and is preferred if it adds only this share to the time that is left."""
_STEPS_BACK = 2
"""After this many cuts have failed their proof, each further one gives up half of the gain."""
_SLACK = 1e-4
"""For the last bit of a MixUp."""
_IN_A_BATCH = 3


class _Refused(Exception):
    """Says why nothing is kept of one kind of dataset."""


@dataclass
class Probe:
    dataset: Any
    indices: Sequence[Any]
    """They begin with some that may share a batch."""
    batch_size: int
    batched: bool
    collate: Callable[[Any], Any]
    folder: Path
    trusts_files: bool
    code: Any
    """All of the user's that a worker runs."""

    def run(self) -> tuple[Findings, dict[str, tuple[Any, ...]]]:
        """The findings, and apart from them the classes of kept containers: their keys by their names."""
        unused, untouched = Surveyor({}).survey(parts_of(self.dataset)), Surveyor({}).survey(self.code)
        kinds = self._samples_by_kind()
        used = Surveyor({}).survey(parts_of(self.dataset))
        self._chance = Chance(Draws([*all_generators(), *used.generators.values()]))
        self._values, self._files = Values(), dict[str, None]()
        with self._chance.patches.applied():
            cuts, reasons = {}, []
            for kind, (samples, at_once) in kinds.items():
                try:
                    cuts[kind] = self._cut(samples, at_once)
                except _Refused as reason:
                    reasons.append(str(reason))
            findings = Findings(
                cuts,
                "; ".join(reasons) or None,
                files=tuple(self._files),
                holds_reads=used.has_memo or used.digest != unused.digest,
                classes=self._values.classes,
            )
            findings = self._with_reads_and_swaps(findings)
        touched = Surveyor({}).survey(self.code)
        is_stateless = touched.digest == untouched.digest and not (touched.doubt or touched.has_memo)
        return replace(findings, is_stateless=is_stateless, classes={}), self._values.keys

    def _samples_by_kind(self) -> dict[str, tuple[list[tuple[Any, Any]], bool]]:
        """Each has been made once, so that the dataset has set itself up. Those that raise are left out."""
        found: dict[str, tuple[list[tuple[Any, Any]], bool]] = {}
        seconds: dict[str, list[float]] = {}
        errors: list[Exception] = []

        def note(part: Any, indices: list[Any], at_once: bool) -> list[None]:
            samples, times = found.setdefault(kind_of(part), ([], at_once))[0], seconds.setdefault(kind_of(part), [])
            for index in indices:
                is_enough = len(samples) >= _MOST or (len(samples) >= _FEWEST and sum(times[1:]) > _SECONDS)
                if not is_enough and len(errors) < _MOST:
                    began = time.perf_counter()
                    try:
                        read_plainly(part, [index], at_once)
                        samples.append((part, index))
                    except Exception as error:
                        errors.append(error)
                    times.append(time.perf_counter() - began)
            return [None] * len(indices)

        read_through(self.dataset, list(self.indices), self.batched, note)
        if errors and not any(samples for samples, _ in found.values()):
            raise errors[0]
        return {kind: pair for kind, pair in found.items() if pair[0]}

    def _cut(self, samples: list[tuple[Any, Any]], at_once: bool) -> Cut:
        name, draws = type(samples[0][0]).__name__, self._chance.draws
        proof = CutProof(samples, at_once, self._chance, self._values, self.folder)
        state, began = draws.state(), time.perf_counter()
        made = [read_plainly(part, [index], at_once)[0] for part, index in samples]
        seconds, reason = (time.perf_counter() - began) / len(samples), None
        if draws.state() == state:
            try:
                if seconds < reading_seconds(max(map(self._values.cost, made))):
                    raise _Refused(f"{name} makes a sample as quickly as a kept one could be read")
                reason = proof.unsteadiness(Cut()) or proof.difference(Cut(), trusts_files=self.trusts_files)
            except UnsupportedError as error:
                reason = str(error)
            if reason is None:
                self._files |= proof.files
                return Cut()
        del made
        if at_once:
            raise _Refused(f"{name} makes whole batches, and {reason or 'draws random numbers for them'}")
        try:
            tracer = Tracer(draws, self._values)
            cut = self._best(Cutter(tracer.trace(samples), tracer.seen), proof, reason)
        except CannotCut as why:
            raise _Refused(f"{name}.__getitem__ cannot be cut, since {why}{f'; and {reason}' * bool(reason)}") from None
        except _Refused:
            raise
        except Exception as error:
            raise _Refused(f"{name}.__getitem__ fails when it is rewritten ({one_line(error)})") from None
        self._files |= proof.files
        return cut

    def _best(self, cutter: Cutter, proof: CutProof, why_not_whole: str | None) -> Cut:
        """The one that saves most, among those that can be shown to be right."""
        gains = [cutter.gain(limit) for limit in range(len(cutter) + 1)]
        reason = why_not_whole and f"{cutter.where(len(cutter))}: {why_not_whole}"
        if where := cutter.first_draw():
            reason = f"{where}: it draws a random number, and little that can be stored is done before that"
        failures = 0
        while (most := max(gains, default=0.0)) > 0:
            limit = next(
                limit for limit, gain in enumerate(gains) if gain >= most - _NEARLY * max(0.0, cutter.seconds - most)
            )
            cut = proof.with_shared_functions_whole(cutter.cut(limit))
            if problem := proof.unsteadiness(cut):
                limit = bisect_left(range(limit), True, key=lambda each: bool(proof.unsteadiness(cutter.cut(each))))
            elif not (problem := proof.difference(cut, trusts_files=self.trusts_files)):
                return cut
            elif (failures := failures + 1) > _STEPS_BACK:
                limit = next(limit for limit, gain in enumerate(gains) if gain > most / 2)
            reason, gains = f"{cutter.where(max(0, limit - 1))}: {problem}", gains[:limit]
        raise _Refused(reason or f"{cutter.where(0)}: little of what it does can be stored")

    def _with_reads_and_swaps(self, findings: Findings) -> Findings:
        """Each means in turn, on a small batch: when it fills its table, and when it reads from that."""
        indices = list(self.indices[: min(self.batch_size, _IN_A_BATCH)])

        def plain() -> Any:
            return self.collate(read_through(self.dataset, indices, self.batched, read_plainly))

        try:
            repeats = same(*self._chance.twice(plain, plain))
        except Exception:  # one of its samples is bad, which training will say
            return findings

        def tried(means: str, *, swaps: bool) -> Reuser | None:
            table, swapped = scratch_table(self.folder), list[Any]()
            reuser = Reuser(self.dataset, findings, means, Renderer(None) if swaps else None, lambda version: table)
            reuser.begin_epoch()

            def ours() -> Any:
                return reuser.batch(
                    indices, lambda samples: settle_tensors(self.collate(samples)), batched=self.batched
                )

            DeferredTensor.on_new = lambda tensor: swapped.append(weakref.ref(tensor))
            try:
                agrees = all(same(*self._chance.twice(ours, plain), _SLACK * swaps) or not repeats for _ in range(2))
            except (Exception, Mismatch):
                return None
            finally:
                DeferredTensor.on_new = None
            # A dataset that holds on to its results must hold ordinary tensors.
            return reuser if agrees and not reuser.alarm and all(each() is None for each in swapped) else None

        if not (reuser := tried(READS, swaps=True) or tried(READS, swaps=False)):
            return Findings(why_no_cut="its batches differ when its reads are remembered", is_refused=True)
        if findings.cuts and not tried(FIXED, swaps=bool(reuser.renderer)):
            findings = replace(findings, cuts={}, why_no_cut="its batches differ when they are made of kept values")
        return replace(
            findings,
            reads=tuple(sorted(name for each in reuser.reads for name in each.seen)),
            swaps=tuple(reuser.renderer.seen if reuser.renderer else ()),
            reads_a_sample=reuser.table.puts / len(indices) if reuser.table else 0.0,
        )
