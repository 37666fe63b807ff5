"""Serve a reader that is asked for frames by index, as torchcodec's and decord's are.

Such a reader either seeks to a keyframe or decodes on from where it is. In most files both ways give the same frame.
Each frame is stored with its route: the frames that were asked for since the last certain seek. A request with
another route is served only once the groups of pictures on both routes have been decoded both ways, with equal results.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from speedtune.cache.calls import key_of
from speedtune.fastpath.cached_calls import MISS
from speedtune.fastpath.fallback import or_else
from speedtune.fastpath.values import are_identical
from speedtune.video.footage import Footage

_NEAR = 16
"""A reader may decode on to a keyframe that is this near, or as many more frames as it has threads."""
_LONGEST_ROUTE = 256
REWIND = -1

Route = tuple[Any, ...]
"""A route is its kind of start, and then its indices. It holds None in the place of any that have been forgotten."""
Frame = tuple[Any, ...]
"""A frame is an array of pixels, and then anything else that the library says of it."""


class Library(NamedTuple):
    """How to use one library's reader, past the fast path."""

    read: Callable[[Any, list[int]], list[Frame]]
    open_another: Callable[[], Any]
    keyframes: Callable[[], list[int]]


class IndexedReader:
    """Where a reader would be, and the requests that it has not seen because the cache answered them."""

    def __init__(self, footage: Footage, library: Library, threads: int | None) -> None:
        """Without `threads`, no seek is certain to make the reader forget its past."""
        self.footage, self._library = footage, library
        self._near = None if threads is None else _NEAR + (threads if threads > 0 else _NEAR)
        self._last: int | None = None
        self._route: Route = ("fresh",)
        self._unseen, self._must_seek, self._sound = list[int](), False, dict[int, bool]()
        self._actual: int | None = None

    def frames(self, reader: Any, kind: str, indices: Sequence[int], make: Callable[[], list[Frame]]) -> list[Frame]:
        """Return the frames at `indices`, which the library visits in that order, from the cache or from `make`.

        `kind` names the call, since a library may convert single frames and batches in different ways.
        """
        footage, before = self.footage, (self._last, self._unseen[:], self._must_seek)
        footage.begin_visit()
        starts_afresh = self._surely_seeks(self._last, indices[0])
        routes = [self._go_to(index) for index in indices]

        def theirs() -> list[Frame]:
            after = self._last
            if starts_afresh and self._surely_seeks(self._actual, indices[0]):
                self._unseen = []
            else:
                self._last, self._unseen, self._must_seek = before
                self.catch_up(reader)
            self._last = self._actual = after
            self._must_seek = False
            return make()

        stored = [footage.load((kind, index)) for index in indices]
        if all(each is not MISS for each in stored) and self._are_alike(routes, [each[0] for each in stored]):
            return footage.served([each[1] for each in stored], theirs, len(indices))
        made = theirs()
        for index, route, frame, old in zip(indices, routes, made, stored, strict=False):
            if old is MISS:
                footage.store((kind, index), index, (route, frame))
        return made

    def rewind(self) -> None:
        """Record a seek to the start, which `Library.read` gets as the index `REWIND`."""
        self._go_to(REWIND)

    def keep(self, kind: str, index: int, frame: Frame) -> None:
        """Store a frame that was reached by a route that is not known."""
        if self.footage.load((kind, index)) is MISS:
            self.footage.store((kind, index), index, (("unknown", index), frame))

    def catch_up(self, reader: Any) -> None:
        """Bring the reader to the position that it would have. Asking for one frame twice makes it seek."""
        unseen, self._unseen = self._unseen, []
        if unseen and self._must_seek and not self._surely_seeks(self._actual, unseen[0]):
            unseen.insert(0, unseen[0])
        for index in unseen:
            self._library.read(reader, [index])
        self._actual, self._must_seek = self._last, False

    def lose_track(self) -> None:
        """Record that the reader is about to move to a position that is not known."""
        self._last, self._actual, self._route = -1, -1, (os.urandom(16),)

    def _go_to(self, index: int) -> Route:
        if self._surely_seeks(self._last, index):
            self._route, self._unseen, self._must_seek = ("sought",), [], True
        elif len(self._route) > _LONGEST_ROUTE:
            self._route = key_of(self._route), None
        self._last, self._route = index, (*self._route, index)
        self._unseen.append(index)
        return self._route

    def _surely_seeks(self, last: int | None, index: int) -> bool:
        if last is None or last < 0 or self._near is None:
            return False
        return index <= last or (index - last > self._near and self._group_of(index)[0] - last > self._near)

    @cached_property
    def _keyframes(self) -> list[int]:
        return self.footage.noted("keyframes", lambda: or_else(self._library.keyframes, []))

    def _group_of(self, index: int) -> tuple[int, int]:
        """Return the first and the last frame of a frame's group of pictures."""
        keyframes, after = self._keyframes, bisect_right(self._keyframes, index)
        end = keyframes[after] if after < len(keyframes) else self.footage.length
        return keyframes[after - 1] if after else 0, end - 1

    def _are_alike(self, routes: list[Route], others: list[Route]) -> bool:
        """Return whether each pair of routes gives one frame. A fault in one group can carry over into the next."""
        unequal = (one[1:] + other[1:] for one, other in zip(routes, others, strict=True) if one != other)
        visited = set().union(*unequal)
        return None not in visited and all(self._is_sound(max(0, index)) for index in visited)

    def _is_sound(self, index: int) -> bool:
        first, last = self._group_of(index)

        def agree() -> bool:
            reader, route = self._library.open_another(), [*[first - 1][:first], first, last, last, first]
            *_, run_first, run_last, sought_last, sought_first = (self._library.read(reader, [each]) for each in route)
            return bool(run_first and run_last) and are_identical((run_first, run_last), (sought_first, sought_last))

        if self._keyframes and first not in self._sound:
            self._sound[first] = self.footage.noted(("sound", first), lambda: or_else(agree, False))
        return self._sound.get(first, False)
