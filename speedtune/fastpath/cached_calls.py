"""Answer a call from the call cache, under a key that holds its inputs by value, and decide what is worth storing."""

import os
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from time import perf_counter, thread_time
from typing import Any

import numpy as np
import torch

from speedtune.cache.calls import CallCache, key_of
from speedtune.fastpath.checks import READS
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.results import Packed, Stored
from speedtune.fastpath.scope import Scope, current, nearest_scope, using
from speedtune.fastpath.stamps import Unknown, reason_for, stands_alone
from speedtune.fastpath.values import Content, Description, are_identical, file_content, numerics
from speedtune.system.signals import is_from_a_handler

MISS: Any = object()
_HIT_SECONDS, _ARRAY_BYTES_A_SECOND, _PICKLED_BYTES_A_SECOND = 25e-6, 4e9, 2e8
_LEAST_GAIN, _LEAST_GAIN_ON_A_GUESS = 1.5, 10
"""A call must take this many times as long as a hit, or as its key if nothing suggests that the key will return."""
_MAPPED_SHARE, _MOST_MAPPED_GROWTH = 0.1, 3
_COSTLY_SECONDS, _CALLS_A_LOSS, _WORTH_MENDING = 0.01, 50, 2e-4
_LONGEST_REST, _MOST_FAILURES, _MOST_NEW_KEYS = 1024, 32, 250_000

warned: Counter[str] = Counter()


class Site:
    """A source of calls. While they cannot be cached, or gain nothing, it bypasses the cache for ever more of them."""

    def __init__(self, feature: str, library: str | None = None) -> None:
        """The calls are counted under `feature`. Their inputs may hold instances of classes from `library`."""
        self.feature, self.library = feature, library
        self.rest = self.failures = self.new_keys = 0
        self._cache: CallCache | None = None
        self._reason, self._call, self.is_reported = "", feature, True

    def is_open(self, scope: Scope) -> bool:
        """Return whether the next call should try the cache."""
        if scope.cache is None or self.feature in scope.off:
            if scope.cache:
                scope.leaves(self.feature, "differed")
            return False
        if scope.cache is not self._cache:  # What an earlier job's calls gained says nothing of this one's.
            self._cache, self.rest, self.failures, self.new_keys = scope.cache, 0, 0, 0
        self.rest -= (is_resting := self.rest > 0)
        if is_resting and self.is_reported:
            scope.leaves(self._call, self._reason or "never-repeats")
        return not is_resting

    def fail(self, error: Exception | None = None, reason: str = "unsupported", call: str = "") -> None:
        """Record a call that could not be cached, under the name `call` if it has one more exact than the feature's.

        An error of an unforeseen kind overrides the reason.
        """
        if error and is_from_a_handler(error):
            raise error
        self._reason, self._call = reason_for(error, reason) if error else reason, call or self.feature
        if self.is_reported and (scope := nearest_scope()):
            scope.leaves(self._call, self._reason)
        self.failures = min(self.failures + 1, _MOST_FAILURES)
        self.rest = min(_LONGEST_REST, 2**self.failures // 8)

    def succeed(self, seconds: float) -> None:
        """Record a call that was worth caching. A cheap one does not make up for many that were not."""
        self._reason, self._call = "", self.feature
        self.failures = max(0, self.failures - 1 - int(_MOST_FAILURES * seconds / _COSTLY_SECONDS))

    def look_up(self, scope: Scope, inputs: Callable[[], Any], blame: Callable[[], str] = str) -> "CachedCall | None":
        """Return the call's entry, or None if its inputs have no key. `blame` then names the call by such an input."""
        current.is_keying = True
        try:
            return CachedCall(scope, self, inputs)
        except Exception as error:  # The call itself will raise whatever the user should see.
            if is_from_a_handler(error):
                raise
            is_mistake = isinstance(error, LookupError | AttributeError | TypeError | NameError)
            self.fail(Unknown() if is_mistake else error, "unknown-input", blame() if self.is_reported else "")
            return None
        finally:
            current.is_keying = False


class CachedCall:
    """One call's entry. If `result` is `MISS`, make the call inside `with`, and pass its result to `store`."""

    def __init__(self, scope: Scope, site: Site, inputs: Callable[[], Any]) -> None:
        assert scope.cache is not None
        self._scope, self._site, self._inputs, self._cache = scope, site, inputs, scope.cache
        self.key = self._new_key()
        header = self._cache.read(self.key)
        self._was_seen, self.result, self._expected = header == b"", MISS, MISS
        self.has_returned = self._was_seen and self._cache.returns(self.key)
        self.seconds = self._began = self._inner_seconds = self._inner_bytes = 0.0
        self._files: dict[str, bytes] = {}
        self._is_repeatable = True
        if header:
            self._restore(Stored(self._cache, header))
        self.is_hit = self.result is not MISS

    def _new_key(self) -> bytes:
        began, self._given, shown = thread_time(), Description(self._site.library), warned["shown"]
        key = key_of((self._site.feature, self._given.of(self._inputs())))
        if warned["shown"] != shown:  # The user's code must read that input itself, and get its warning.
            raise Unknown
        self._keying = thread_time() - began
        return key

    def _restore(self, stored: Stored) -> None:
        scope, site = self._scope, self._site
        self.has_returned = all(_digest(path) == digest for path, digest in stored.files.items())
        with suppress(Unknown):
            if self.has_returned:
                result, site.new_keys = stored.load(), 0
                site.succeed(stored.seconds)
                scope.counts[site.feature] += 1
                scope.counts["hits"] += 1
                self.result, self._expected = (MISS, result) if scope.checks.is_due(READS) else (result, MISS)

    def reads(self, path: Any) -> Any:
        """Make the result depend on a file that the call is about to read, and return the path."""
        try:
            started, began, content = perf_counter(), thread_time(), file_content(path)
            if not stands_alone(path):
                raise Unknown
            self._files[str(path)] = key_of("file", content.data)
            self._given.trace(content.is_settled)
            self._keying, self._began = self._keying + thread_time() - began, self._began + perf_counter() - started
        except (Unknown, OSError, ValueError):
            self._is_repeatable = False
        return path

    def __enter__(self) -> None:
        self._outer, self._scope.call = self._scope.call, self
        self._effects, self._began = self._side_effects(), perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds, self._scope.call = perf_counter() - self._began, self._outer
        self._is_repeatable &= self._side_effects() == self._effects

    def _side_effects(self) -> Any:
        """Only a library's own objects and Python code can draw. Regions and compiled readers can only warn."""
        return side_effects() if self._site.library else warned["shown"]

    def store(self, result: Any, sliced: Sequence[Any] = ()) -> None:
        """Store the result if that is safe and worth it, or compare it with the cache's if a spot check is due."""
        try:
            if self._expected is not MISS:
                self._scope.checks.has_checked(READS, self.seconds)
                if not are_identical(result, self._expected):
                    self._scope.differs(self._site.feature)
            elif self._is_repeatable and self._is_worth_it(packed := Packed(result, self._given, sliced)):
                self._admit(packed)
            else:
                self._site.fail(None, "too-cheap" if self._is_repeatable else "side-effect")
                if self._keying > max(self.seconds, _COSTLY_SECONDS):  # A large file was hashed to read a little of it.
                    self._site.rest += int(_CALLS_A_LOSS * self._keying / max(self.seconds, _HIT_SECONDS))
        except Exception as error:
            would_gain = self.seconds > max(_WORTH_MENDING, self._least_gain * self._keying)
            self._site.fail(error, "unknown-result" if would_gain else "too-cheap")

    @property
    def _least_gain(self) -> float:
        return _LEAST_GAIN if self.has_returned or self._given.has_content else _LEAST_GAIN_ON_A_GUESS

    def _is_worth_it(self, packed: Packed) -> bool:
        """Compare the call's time with a hit's. If the cached calls within it have smaller results, they can serve."""
        size, seconds = float(packed.size), self.seconds
        if outer := self._scope.call:
            outer._inner_seconds, outer._inner_bytes = outer._inner_seconds + seconds, outer._inner_bytes + size
        if size > self._inner_bytes:
            seconds -= self._inner_seconds
        if not 0 < self._inner_bytes * _MOST_MAPPED_GROWTH < size:
            size -= (1 - _MAPPED_SHARE) * sum(packed.mapped.values())
        if seconds < self._least_gain * self._keying:
            return False
        reading = _HIT_SECONDS + size / _ARRAY_BYTES_A_SECOND + len(packed.pickled) / _PICKLED_BYTES_A_SECOND
        return seconds > _LEAST_GAIN * (self._keying + reading)

    @property
    def is_wanted(self) -> bool:
        """A result is stored only if its key has returned, or its inputs are settled data."""
        return self.has_returned or (self._given.has_content and self._given.is_settled)

    @property
    def is_stored(self) -> bool:
        return bool(self._cache.read(self.key))

    def note(self) -> None:
        """Count a miss, and record that the key has been seen. Keys that never return make the site rest."""
        site = self._site
        site.new_keys = 0 if self.has_returned else site.new_keys + 1
        site.rest = min(_LONGEST_REST, site.new_keys // _MOST_NEW_KEYS)
        self._scope.counts["misses"] += self.has_returned or self._given.has_content
        if not self.has_returned:
            self._cache.write(self.key, b"", has_returned=True)

    def make(self, compute: Callable[[], Any], to_store: Callable[[Any], Any] = lambda result: (result, ())) -> Any:
        """Return the hit, or else the library's result. `to_store` turns that into the arguments of `store`."""
        if not self.is_hit:
            with self, using(None):
                self.result = compute()
            self.store(*to_store(self.result))
        return self.result

    def _admit(self, packed: Packed) -> None:
        self._site.succeed(self.seconds)
        self.has_returned |= self._was_seen and self.is_wanted  # An earlier run has read the same stored data.
        self.note()
        feature = self._site.feature
        if self.is_wanted and self._scope.may_store(feature, packed.size, self.seconds, has_returned=self.has_returned):
            # The call may have changed an input in place, or another process may have changed a file.
            if self._new_key() != self.key or any(_digest(path) != each for path, each in self._files.items()):
                raise Unknown
            stored = packed.write(self._cache, self.key, self._files, self.seconds, has_returned=self.has_returned)
            self._scope.has_stored(feature, stored)


def _digest(path: str) -> bytes | None:
    with suppress(Unknown, OSError):
        return key_of("file", file_content(path).data)
    return None


def side_effects() -> tuple[Any, ...]:
    """Return the global generators' states and the number of warnings. A call that changes these is not cached."""
    numpy_state: Any = np.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state().numpy().tobytes()
    return random.getstate(), pickle.dumps(numpy_state), torch_state, warned["shown"]


def cached_call(scope: Scope, site: Site, inputs: Callable[[], Any], compute: Callable[[], Any]) -> Any:
    """Return `compute()` through the cache, or `NotImplemented`. `inputs` returns all that the result depends on."""
    if not site.is_open(scope) or (call := site.look_up(scope, inputs)) is None:
        return NotImplemented
    return call.make(compute)


def cached_items(scope: Scope, site: Site, shared: bytes, items: list[Any], compute: Callable[[int], Any]) -> list[Any]:
    """Return `compute(position)` for each item of a batch, or nothing if the library is to make it whole."""
    calls = []
    for item in items:
        if (call := site.look_up(scope, lambda item=item: (shared, item))) is None:  # type: ignore[misc]
            return []
        calls.append(call)
    if any(call.is_wanted for call in calls):
        return [call.make(partial(compute, position)) for position, call in enumerate(calls)]
    for call in calls:
        call.note()
    return []


def checked(scope: Scope, feature: str, ours: Any, theirs: Callable[[], Any], library: str | None = None) -> Any:
    """Return an adapter's own result. If a spot check is due, compare it with the library's, and return that."""
    if not scope.checks.is_due(READS):
        return ours
    with scope.checks.checking(READS), using(None):
        if not are_identical(result := theirs(), ours, library):
            scope.differs(feature)
    return result


def pure(
    target: str,
    feature: str,
    skips: Sequence[str] = (),
    *,
    reads: bool = False,
    when: Callable[..., bool] = lambda *arguments, **keywords: True,
) -> Patch:
    """Return a patch that caches a library function whose result depends only on its arguments.

    Args:
        target: The function or method, as `module:name`.
        feature: The name under which it is counted.
        skips: As for `Patch`.
        reads: Whether the first argument is the data to decode, as a path or in memory.
        when: This takes the function's arguments, and returns whether the call may be cached.
    """
    site = Site(feature, library := target.partition(":")[0].partition(".")[0])

    def fast(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
        def inputs() -> Any:
            if not when(*arguments, **keywords):
                raise Unknown
            given = (source_of(arguments[0]), *arguments[1:]) if reads else arguments
            return target, version_of(library), numerics(), given, keywords

        return cached_call(scope, site, inputs, lambda: patch.original(*arguments, **keywords))

    return (patch := Patch(target, fast, None, skips, has_effects=True))


def source_of(source: Any) -> Any:
    """Return a reader's input by its content. A reader may choose the format by a path's suffix."""
    if type(source) in (bytes, torch.Tensor):
        return source, Content(b"")
    return type(source).__name__, file_content(source), os.path.splitext(source)[1]


@cache
def version_of(library: str) -> tuple[str, ...]:
    return tuple(str(vars(sys.modules[library]).get(name)) for name in ("__version__", "__file__"))
