"""The user's values as bytes and back, as they were: with their layout in memory, and an object held twice as one."""

from collections import UserDict
from collections.abc import Iterator, Mapping, Sized
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile

from speedtune.engines.deferred.calls import PLAIN_MODES
from speedtune.engines.deferred.images import deferred, settled
from speedtune.errors import UnsupportedError
from speedtune.samples.classes import can_be_rebuilt
from speedtune.samples.codecs import CODECS, codec_for
from speedtune.samples.records import header_of, pack, pack_contents, pack_leaves, unpack, unpack_leaves
from speedtune.samples.tree import BUILT_IN, Tree, children, flatten, name_of_class, unflatten

_MUTABLE = (np.ndarray, torch.Tensor, Image.Image, list, bytearray)
_MOST_HEADERS = 4096
_MOST_PARTS = 20_000
"""A larger tree is taken for the dataset's own index."""
_BYTES_A_LEAF = 8000
"""What can be read in the time that it takes to rebuild one object."""
_ROUNDING = 1000
"""Times a float type's precision: sums differ by this much with the number of threads."""


def is_container(kind: type) -> bool:
    """A tokeniser's result is a `UserDict`."""
    return can_be_rebuilt(kind) or issubclass(kind, UserDict)


class Values:
    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        """`classes` are the containers that may occur, by name. Without them, it collects those that do."""
        self.classes, self._collects = {**BUILT_IN, **(classes or {})}, classes is None
        self.keys: dict[str, tuple[Any, ...]] = {}
        """Of each class that it has collected."""
        self._kinds = set(self.classes.values())
        self._headers: dict[object, bytes] = {}
        self._notes: dict[str, bytes] = {}

    def _take_apart(self, value: Any) -> tuple[Tree | None, list[Any]]:
        leaves: list[Any] = []
        seen: set[int] = set()

        def is_leaf(part: Any) -> bool:
            kind = type(part)
            if self._collects and kind not in self._kinds and is_container(kind):
                self._kinds.add(self.classes.setdefault(name_of_class(kind), kind))
                self.keys[name_of_class(kind)] = tuple(children(part) or ())
            if kind not in self._kinds or (kind is list and CODECS["array"].takes(part)):
                return True
            if id(part) in seen or len(leaves) + (len(part) if isinstance(part, Sized) else 0) > _MOST_PARTS:
                raise UnsupportedError("it holds one container twice, or a very large one")
            if not isinstance(part, tuple):
                seen.add(id(part))
            return False

        return flatten(value, leaves, is_leaf), leaves

    def cost(self, value: Any) -> int:
        """About the bytes that storing it takes. Raises `UnsupportedError` as `store` would."""
        leaves = self._take_apart(value)[1]
        for leaf in leaves:
            codec_for(_checked(leaf))
        return _BYTES_A_LEAF * len(leaves) + sum(map(_bytes_of, leaves))

    def store(self, value: Any, *, is_final: bool = False) -> tuple[bytes, bytes]:
        """A record, and notes on its leaves. Arrays that overlap can be stored only if no code is to change them."""
        if not (is_final and (flat := _flat(value))):
            return self._store(value, is_final)
        if flat[0] not in self._headers:
            record, notes = self._store(value, is_final)
            if len(self._headers) < _MOST_HEADERS:
                self._headers[flat[0]] = header_of(memoryview(record))
            return record, notes
        return pack_contents(self._headers[flat[0]], flat[1]), b""

    def _store(self, value: Any, is_final: bool) -> tuple[bytes, bytes]:
        tree, leaves = self._take_apart(value)
        notes: list[tuple[int, str, Any]] = []
        places: dict[int, int] = {}
        stored = list(leaves)
        for place, leaf in enumerate(leaves):
            if not isinstance(leaf, _MUTABLE):
                continue
            if places.setdefault(id(_checked(leaf)), place) != place:
                stored[place] = None
                notes.append((place, "same", places[id(leaf)]))
            elif isinstance(leaf, Image.Image):
                stored[place] = np.asarray(leaf) if settled(leaf).mode in PLAIN_MODES and min(leaf.size) else leaf
                notes.append((place, "image", leaf.info))
            elif axes := _axes_in_memory(leaf):
                stored[place] = _permuted(leaf, axes)
                notes.append((place, "axes", np.argsort(axes).tolist()))
        if not is_final and _any_overlap([span for place in places.values() if (span := _span(leaves[place]))]):
            raise UnsupportedError("two of its arrays share memory")
        return pack_leaves(tree, stored), self._packed(notes) if notes else b""

    def _packed(self, notes: list[tuple[int, str, Any]]) -> bytes:
        """Most samples have the same."""
        if any(kind == "image" and detail for _, kind, detail in notes):
            return pack(notes)
        if (key := repr(notes)) not in self._notes and len(self._notes) < _MOST_HEADERS:
            self._notes[key] = pack(notes)
        return self._notes.get(key) or pack(notes)

    def restore(self, record: memoryview, notes: memoryview) -> Any:
        """The value lies in the memory of `record`."""
        tree, leaves = unpack_leaves(record)
        for place, kind, detail in unpack(notes) if len(notes) else ():
            leaf = leaves[place]
            if kind == "image":
                leaves[place] = deferred(leaf) if isinstance(leaf, np.ndarray) else leaf
                leaves[place].info = detail
            else:
                leaves[place] = leaves[detail] if kind == "same" else _permuted(leaf, detail)
        return unflatten(tree, iter(leaves), self.classes)


def _flat(sample: Any) -> tuple[object, list[bytes]] | None:
    """For a tuple or dict of distinct plain arrays and ints: all that its header depends on, and its leaves' bytes."""
    is_named = type(sample) is dict and all(type(key) is str for key in sample)
    if not (is_named or type(sample) is tuple):
        return None
    layout: list[object] = [tuple(sample) if is_named else None]
    contents, seen = [], set()
    try:
        for leaf in sample.values() if is_named else sample:
            kind = type(leaf)
            array = leaf.numpy() if kind is torch.Tensor else np.array(leaf, np.int64) if kind is int else leaf
            if type(array) is not np.ndarray or not array.flags.c_contiguous or id(leaf) in seen:
                return None
            seen.add(None if kind is int else id(leaf))
            layout.append((kind, array.dtype, array.shape))
            contents.append(array.tobytes())
    except (TypeError, RuntimeError, OverflowError):
        return None
    return tuple(layout), contents


def _checked(leaf: Any) -> Any:
    if isinstance(leaf, ImageFile.ImageFile | np.memmap):
        raise UnsupportedError("it holds an open file")
    if isinstance(leaf, torch.Tensor) and (leaf.requires_grad or not leaf.is_cpu):
        raise UnsupportedError("it holds a tensor that is on a GPU or has a gradient")
    return leaf


def _bytes_of(leaf: Any) -> int:
    if isinstance(leaf, Image.Image):
        return leaf.width * leaf.height * len(leaf.getbands())
    return getattr(leaf, "nbytes", 0) or (len(leaf) if isinstance(leaf, Sized) and not hasattr(leaf, "shape") else 0)


def _axes_in_memory(array: Any) -> list[int] | None:
    """Later steps' speed and rounding depend on this order. None if it is the usual one."""
    if type(array) is np.ndarray and not array.flags.c_contiguous:
        strides = array.strides
    elif type(array) is torch.Tensor and array.layout == torch.strided and not array.is_contiguous():
        strides = array.stride()
    else:
        return None
    axes = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    return None if axes == sorted(axes) else axes


def _permuted(array: Any, axes: list[int]) -> Any:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


Span = tuple[int, int]


def _span(value: Any) -> Span | None:
    """The addresses between which an array lies."""
    if isinstance(value, np.ndarray) and value.size:
        start, steps = value.__array_interface__["data"][0], value.strides
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested and value.numel():
        start, steps = value.data_ptr(), tuple(step * value.itemsize for step in value.stride())
    else:
        return None
    reaches = [step * (side - 1) for step, side in zip(steps, value.shape, strict=True)]
    return start + sum(min(0, each) for each in reaches), start + sum(max(0, each) for each in reaches) + value.itemsize


def _any_overlap(spans: list[Span]) -> bool:
    spans = sorted(spans)
    return any(one[1] > following[0] for one, following in zip(spans, spans[1:], strict=False))  # noqa: RUF007


class Memory(NamedTuple):
    """What can be changed through a value. It holds those objects, so that their addresses stay theirs."""

    containers: dict[int, Any]
    leaves: dict[int, tuple[Any, Span | None]]

    @classmethod
    def of(cls, value: Any) -> "Memory":
        memory = cls({}, {})
        for _, part in zip(range(_MOST_PARTS), _parts(value), strict=False):
            if isinstance(part, _MUTABLE) and (
                type(part) is not list or (_is_short(part) and CODECS["array"].takes(part))
            ):
                memory.leaves[id(part)] = part, _span(part)
            elif not isinstance(part, tuple) and is_container(type(part)):
                memory.containers[id(part)] = part
        return memory

    def overlaps(self, other: "Memory", *, but_for_whole_leaves: bool = False) -> bool:
        common = self.leaves.keys() & other.leaves.keys()
        if self.containers.keys() & other.containers.keys() or (common and not but_for_whole_leaves):
            return True
        ours, theirs = ([(key, span) for key, (_, span) in each.leaves.items() if span] for each in (self, other))
        return any(one != two and a[0] < b[1] and b[0] < a[1] for one, a in ours for two, b in theirs)


def overlapping(memories: Mapping[str, Memory], foreign: set[str]) -> set[frozenset[str]]:
    """The pairs of variables that would come apart if they were stored."""
    return {
        frozenset(pair)
        for pair in combinations(memories, 2)
        if memories[pair[0]].overlaps(memories[pair[1]], but_for_whole_leaves=foreign.isdisjoint(pair))
    }


def _is_short(value: Any) -> bool:
    return not isinstance(value, list | tuple | dict) or len(value) <= _MOST_PARTS


def _parts(value: Any, depth: int = 8) -> Iterator[Any]:
    yield value
    if depth and is_container(type(value)) and _is_short(value):
        for part in (children(value) or {}).values():
            yield from _parts(part, depth - 1)


def same(one: Any, other: Any, slack: float = 0.0, depth: int = 16) -> bool:
    """Equal in structure, types and content. `slack` is the share of their range by which floats may differ."""
    one, other = settled(one), settled(other)
    if type(one) is not type(other):
        return False
    if isinstance(one, Image.Image):
        return pack(one) == pack(other)
    if isinstance(one, torch.Tensor | np.ndarray) and one.dtype != object:
        return (one.shape, one.dtype) == (other.shape, other.dtype) and _same_numbers(one, other, slack)
    if isinstance(one, np.ndarray):
        one, other = one.tolist(), other.tolist()
    ours, theirs = children(one), children(other)
    if ours is None or theirs is None:
        if (type(one).__eq__ is not object.__eq__ and not hasattr(one, "__array__")) or isinstance(one, np.generic):
            return bool(one == other or (one != one and other != other))
        if hasattr(one, "__array__"):
            return same(np.asarray(one), np.asarray(other), slack, depth)
        ours, theirs = getattr(one, "__dict__", {}), getattr(other, "__dict__", {})
    if one is other or not depth:
        return True
    return list(ours) == list(theirs) and all(same(ours[key], theirs[key], slack, depth - 1) for key in ours)


def _same_numbers(one: Any, other: Any, slack: float) -> bool:
    if isinstance(one, torch.Tensor):
        one, other = (each.detach().as_subclass(torch.Tensor).cpu().to_dense() for each in (one, other))
        one, other = (
            (each.float() if each.dtype == torch.bfloat16 else each).numpy(force=True) for each in (one, other)
        )
    if one.tobytes() == other.tobytes():
        return True
    if (
        one.dtype.kind not in "fc"
        or not np.array_equal(finite := np.isfinite(one), np.isfinite(other))
        or not finite.any()
    ):
        return False
    gaps, largest = np.abs(one[finite] - other[finite]), float(np.abs(other[finite]).max())
    precision = min(_ROUNDING * np.finfo(one.dtype).eps, 2e-3)
    return bool(gaps.max() <= precision * largest or gaps.mean() <= slack * largest)
