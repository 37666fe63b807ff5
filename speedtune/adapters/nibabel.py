"""Cache the voxels that nibabel unpacks from a compressed file. A part of a volume is then read from the cache."""

import io
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.fileslice import canonical_slicers, fileslice

from speedtune.fastpath.cached_calls import Site, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import stamp_of
from speedtune.fastpath.values import Content, memory_of

_SITE = Site("nibabel")


class _Voxels(io.RawIOBase):
    """A volume's memory as a file. `BytesIO` would copy all of it."""

    def __init__(self, volume: np.ndarray) -> None:
        self._volume, self._memory, self._position = volume, memory_of(volume), 0

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        return self._memory[self._position : self._position + size].tobytes()


def _unscaled(scope: Scope, self: Any, slicer: Any) -> Any:
    path, shape, dtype, order = self.file_like, self.shape, self.dtype, self.order
    is_packed = type(path) is str and path.endswith((".gz", ".bz2", ".mgz", ".zst"))
    if type(self) is not ArrayProxy or not is_packed or self._keep_file_open or not _SITE.is_open(scope):
        return NotImplemented
    is_whole = canonical_slicers(slicer, shape, False) == canonical_slicers((), shape, False)
    layout = version_of("nibabel"), shape, dtype, order, self.offset, is_whole
    if (call := _SITE.look_up(scope, lambda: (layout, stamp_of(path), Content(b"", is_settled=True)))) is None:
        return NotImplemented
    volume = call.make(lambda: _UNSCALED.original(self, ()), lambda made: (made, [] if is_whole else [made]))
    if not (is_whole or call.is_hit or call.is_stored):  # Unpacking all for the sake of a part pays only if it is kept.
        _SITE.fail()
    return volume if is_whole else fileslice(_Voxels(volume), slicer, shape, dtype, order=order)


_UNSCALED = Patch("nibabel.arrayproxy:ArrayProxy._get_unscaled", _unscaled, None)
PATCHES = [_UNSCALED]
