"""Cache reads of compressed HDF5 datasets, where one row costs a whole chunk's decompression.

Such files are too large to hash, so the key holds the identity and the times of the open file.
"""

from typing import Any

import h5py

from speedtune.fastpath.cached_calls import Site, cached_call, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import stamp_of
from speedtune.fastpath.values import Content

_SITE = Site("h5py")
_MOST_DATASETS = 1024
_descriptors: dict[Any, int | None] = {}
"""HDF5 never reuses an open file's number. This maps that and a dataset's place to the file, if it can be cached."""


def _descriptor_of(dataset: Any) -> int | None:
    file = h5py.h5i.get_file_id(dataset)
    is_plain = file.get_intent() == h5py.h5f.ACC_RDONLY and file.get_access_plist().get_driver() == h5py.h5fd.SEC2
    return file.get_vfd_handle() if is_plain and dataset.get_create_plist().get_nfilters() else None


def _read(scope: Scope, self: Any, args: Any, new_dtype: Any) -> Any:
    if type(self) is not h5py.Dataset:
        return NotImplemented
    place = h5py.h5g.get_objinfo(self.id)
    if (known := (place.fileno, place.objno)) not in _descriptors:
        if len(_descriptors) >= _MOST_DATASETS:
            _descriptors.clear()
        _descriptors[known] = _descriptor_of(self.id)
    if (descriptor := _descriptors[known]) is None:
        return NotImplemented

    def inputs() -> Any:
        identity, config = (*stamp_of(descriptor), *place.objno), h5py.get_config()
        settings = *version_of("h5py"), *config.complex_names, *config.bool_names
        return settings, identity, args, new_dtype, Content(b"", is_settled=True)

    return cached_call(scope, _SITE, inputs, lambda: _READ.original(self, args, new_dtype))


_READ = Patch("h5py:Dataset.__getitem__", _read, None)
PATCHES = [_READ]
