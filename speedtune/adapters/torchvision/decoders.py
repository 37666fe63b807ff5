"""Cache the results of the CPU image decoders in `torchvision.io`."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torchvision.io import ImageReadMode

from speedtune.fastpath.cached_reads import Content, cached_read, file_content
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stacking import is_dense
from speedtune.fastpath.tensors import array_of
from speedtune.system.torch_internals import is_view, torch_is_plain

_MODULE = "torchvision.io.image"


def _content(source: Any) -> Content | None:
    if type(source) is not torch.Tensor:
        return file_content(source)
    is_bytes = source.dtype is torch.uint8 and source.ndim == 1 and source.is_contiguous() and is_dense(source)
    return Content(array_of(source).data) if is_bytes else None


def _decoded(scope: Scope, patch: Patch, content: Callable[[], Content | None], source: Any, *settings: Any) -> Any:
    if not all(type(each) in (bool, str, ImageReadMode) for each in settings) or not torch_is_plain():
        return NotImplemented

    made = []

    def read() -> tuple[Any, int]:
        made.append(tensor := patch.original(source, *settings))
        return array_of(tensor) if tensor.dtype is torch.uint8 else None, is_view(tensor)

    result = cached_read(scope, "decode_image", (torchvision.__version__, patch.target.name, settings), content, read)
    if made or result is NotImplemented:
        return made[0] if made else result
    tensor = torch.empty_strided(result[0].shape, result[0].strides, dtype=torch.uint8)  # It owns its memory.
    array_of(tensor)[...] = result[0]
    return tensor[...] if result[1] else tensor


def _read_image(scope: Scope, path: Any, mode: Any, apply_exif_orientation: Any) -> Any:
    return _decoded(scope, _READ, lambda: file_content(path), path, mode, apply_exif_orientation)


def _decode_image(scope: Scope, input: Any, mode: Any, apply_exif_orientation: Any) -> Any:
    return _decoded(scope, _IMAGE, lambda: _content(input), input, mode, apply_exif_orientation)


def _decode_png(scope: Scope, input: Any, mode: Any, apply_exif_orientation: Any) -> Any:
    if type(input) is not torch.Tensor:
        return NotImplemented
    return _decoded(scope, _PNG, lambda: _content(input), input, mode, apply_exif_orientation)


def _decode_jpeg(scope: Scope, input: Any, mode: Any, device: Any, apply_exif_orientation: Any) -> Any:
    if type(input) is not torch.Tensor or str(device) != "cpu":
        return NotImplemented
    return _decoded(scope, _JPEG, lambda: _content(input), input, mode, "cpu", apply_exif_orientation)


_READ = Patch(f"{_MODULE}:read_image", _read_image, None, [f"{_MODULE}:read_file", f"{_MODULE}:decode_image"])
_IMAGE = Patch(f"{_MODULE}:decode_image", _decode_image, None, [f"{_MODULE}:read_file"])
_PNG = Patch(f"{_MODULE}:decode_png", _decode_png, None)
_JPEG = Patch(f"{_MODULE}:decode_jpeg", _decode_jpeg, None)
PATCHES = [_READ, _IMAGE, _PNG, _JPEG]
