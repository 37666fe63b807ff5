"""Store a call's result in the call cache, and restore it with the same types, layout and ownership of memory."""

import io
import pickle
from collections.abc import Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import torch

from speedtune.cache.calls import LARGEST_READ, CallCache, key_of
from speedtune.fastpath.stamps import MOST_BYTES, Unknown
from speedtune.fastpath.values import DESCRIBERS, Description, memory_of
from speedtune.system.torch_internals import is_view

STORABLE: set[type] = set()
"""Adapters list here those types in `DESCRIBERS` that pickle restores exactly."""
_INLINE_BYTES, _LEAST_MAPPED, _MOST_ARRAYS = 2**14, 2**19, 256


class Packed(pickle.Pickler):
    """A result as a pickled header and the memory of its large arrays. It is valid until the result is changed.

    An array is stored under the hash of its bytes, so results that have an equal one share it.
    """

    def __init__(self, result: Any, inputs: Description, sliced: Sequence[Any] = ()) -> None:
        """Raise `Unknown` if a restored result could be told from this one, as when it is a view of an input.

        The arrays in `sliced` will only be sliced, so large ones are restored as pages that are read on demand.
        """
        super().__init__(header := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        (outputs := Description()).of(result)
        kinds = {type(value) for _, value in outputs.mutable.values()}
        if kinds & {np.memmap, *DESCRIBERS} - STORABLE or not outputs.mutable.keys().isdisjoint(inputs.mutable):
            raise Unknown
        if len(outputs.arrays) + len(inputs.arrays) > _MOST_ARRAYS:
            raise Unknown
        own, given = (list(map(memory_of, each.arrays)) for each in (outputs, inputs))
        if any(np.may_share_memory(*pair) for pair in (*combinations(own, 2), *product(own, given))):
            raise Unknown
        self.size = sum(memory.nbytes for memory in own)
        if self.size > MOST_BYTES:
            raise Unknown
        arrays = [each for each in sliced if type(each) in (np.ndarray, torch.Tensor)]
        self.mapped = {id(each): each.nbytes for each in arrays if each.nbytes >= _LEAST_MAPPED}
        self._numbers = {id(array): number for number, array in enumerate(outputs.arrays)}
        self._parts: dict[bytes, np.ndarray] = {}
        self._layouts = [self._layout(*pair) for pair in zip(outputs.arrays, own, strict=True)]
        self.dump(result)
        self.pickled = header.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def _layout(self, array: Any, memory: np.ndarray) -> tuple[Any, ...]:
        if memory.nbytes <= _INLINE_BYTES:
            content = memory.tobytes()
        else:
            self._parts[content := key_of("array", memory.data)] = memory
        if type(array) is torch.Tensor:
            place = array.storage_offset(), tuple(array.shape), array.stride()
            dtype, views = str(array.dtype).removeprefix("torch."), (is_view(array), id(array) in self.mapped)
            return content, memory.nbytes, True, dtype, place, views
        offset = array.__array_interface__["data"][0] - memory.ctypes.data if array.size else 0
        flags = array.flags.owndata, array.flags.writeable, id(array) in self.mapped
        return content, memory.nbytes, False, array.dtype.str, (offset, array.shape, array.strides), flags

    def write(
        self, cache: CallCache, key: bytes, files: dict[str, bytes], seconds: float, *, has_returned: bool
    ) -> bool:
        """Store a result that took `seconds` to make from files with these digests. Return whether there was room."""
        header = pickle.dumps((files, seconds, self._layouts, self.pickled))
        stored = (
            cache.write(name, part.data, has_returned=has_returned, seconds=seconds * part.nbytes / self.size)
            for name, part in self._parts.items()
        )
        return len(header) < LARGEST_READ and all(stored) and cache.write(key, header, has_returned=True)


class Stored(pickle.Unpickler):
    """A result in the cache. `load` returns it, or raises `Unknown` if a part is missing or damaged."""

    def __init__(self, cache: CallCache, header: bytes) -> None:
        self.files, self.seconds, self._layouts, pickled = pickle.loads(header)
        super().__init__(io.BytesIO(pickled))
        self._cache, self._arrays = cache, dict[int, Any]()

    def persistent_load(self, number: int) -> Any:
        if number not in self._arrays:
            self._arrays[number] = self._restore(*self._layouts[number])
        return self._arrays[number]

    def _restore(self, content: bytes, size: int, is_tensor: bool, dtype: str, place: Any, flags: Any) -> Any:
        if is_tensor:
            pages = self._cache.map(content, size) if flags[1] else None
            held = None if pages is None else torch.frombuffer(pages, dtype=torch.uint8, count=size)
            storage = torch.UntypedStorage(size) if held is None else held.untyped_storage()
            tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(storage, *place)
            if held is None:
                self._fill(tensor, content, size)
            return tensor[...] if flags[0] else tensor
        (offset, shape, strides), (is_owner, is_writable, is_sliced) = place, flags
        if is_sliced and (pages := self._cache.map(content, size)) is not None:
            array = np.ndarray(shape, dtype, pages, offset, strides)
        else:
            array = np.ndarray(shape, dtype, None if is_owner else np.empty(size, np.uint8), offset, strides)
            self._fill(array, content, size)
        array.flags.writeable = is_writable
        return array

    def _fill(self, array: Any, content: bytes, size: int) -> None:
        if size > _INLINE_BYTES:
            if not self._cache.read_into(content, memory_of(array).data):
                raise Unknown
        elif size:
            memory_of(array).data[:] = content
