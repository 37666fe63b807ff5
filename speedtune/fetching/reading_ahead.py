"""Decide, from the last batch, whether reading the next one's files on threads would help."""

from typing import Any

from speedtune.fastpath.admission import Admission
from speedtune.fastpath.ahead import ReadAhead
from speedtune.fastpath.scope import Scope
from speedtune.fetching.claims import Claims
from speedtune.fetching.guessing import Guesser

_SLOW_SECONDS = 1e-3
"""Storage is slow if most files take this long to open and read."""
_WAITING_THREADS, _LONGEST_REST, _RETRY = 8, 256, 64


class Reader:
    """What one fetcher has learnt of its dataset's files."""

    def __init__(self, dataset: Any, *, in_worker: bool) -> None:
        self._claims = Claims() if in_worker else None  # Without a queue of batches, any wait would hold up a step.
        self._guesser, self._is_slow, self._decodes = Guesser(dataset), False, False
        self._admission, self._batches, self._next_lesson = Admission(self._guesser.rows()), 0, 0

    def begin(self, scope: Scope, indices: Any) -> None:
        """Start reading a batch's files, if that is likely to help. They are closed when the scope ends."""
        scope.admission, self._batches = self._admission, self._batches + 1
        if self._claims and _are_plain(indices):
            self._claims.begin(scope, indices)
        decodes = self._decodes and scope.threads > 1 and scope.kit is not None and "jpeg" not in scope.off
        is_slow = self._is_slow and self._batches % _RETRY != 0
        if (is_slow or decodes) and _are_plain(indices) and (paths := self._guesser.paths(indices)):
            scope.ahead = ReadAhead(paths, max(scope.threads, _WAITING_THREADS * is_slow), decodes=decodes)

    def learn(self, scope: Scope, indices: Any) -> None:
        """Take note of how a finished batch has read its files."""
        if self._claims:
            self._claims.end(scope.counts)
        if scope.cache and _are_plain(indices, least=1):
            self._admission.end_batch(scope.cache, indices)
        if not (opened := scope.opened) or not _are_plain(indices):
            return
        self._decodes = 2 * scope.counts["jpeg"] > len(indices)
        if not scope.counts["ahead"]:
            self._is_slow = 2 * sum(seconds > _SLOW_SECONDS for seconds in opened.values()) > len(opened)
        is_wanted = self._is_slow or (self._decodes and scope.threads > 1)
        if is_wanted and 2 * scope.counts["ahead"] < len(opened) and self._batches >= self._next_lesson:
            self._guesser.learn(indices, list(opened))
            self._next_lesson = self._batches + min(self._batches, _LONGEST_REST)


def _are_plain(indices: Any, least: int = 2) -> bool:
    return type(indices) is list and len(indices) >= least and set(map(type, indices)) == {int}
