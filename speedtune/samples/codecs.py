"""A sample as bytes and back. Not pickle: that is slow for tensors, and a shared cache must not be able to run code."""

import json
from typing import Any

import numpy as np
import torch
from PIL import Image

from speedtune.errors import UnsupportedError

_ALIGN = 16


def pack_sample(sample: Any) -> bytes:
    buffers: list[bytes] = []
    outline = json.dumps(_outline(sample, buffers)).encode()
    parts = [len(outline).to_bytes(8, "little") + outline, *buffers]
    return b"".join(part + bytes(-len(part) % _ALIGN) for part in parts)


def _outline(value: Any, buffers: list[bytes]) -> Any:
    def stored(content: bytes) -> int:
        buffers.append(content)
        return len(content)

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (tuple, list):
        return [kind.__name__, [_outline(part, buffers) for part in value]]
    if kind is dict:
        return ["dict", [_outline(pair, buffers) for pair in value.items()]]
    if kind is bytes:
        return ["bytes", stored(value)]
    if kind is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return ["tensor", stored(content), str(value.dtype).removeprefix("torch."), list(value.shape)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return ["array" if kind is np.ndarray else "scalar", stored(value.tobytes()), value.dtype.str, value.shape]
    if isinstance(value, Image.Image) and value.mode not in ("P", "PA"):
        return ["pil", stored(value.tobytes()), value.mode, value.size]
    raise UnsupportedError(f"its samples hold a {kind.__name__}, which cannot be stored")


def unpack_sample(data: Any) -> Any:
    """The result shares no memory with `data`."""
    content = memoryview(bytearray(data))
    at = 8 + int.from_bytes(content[:8], "little")
    outline = json.loads(bytes(content[8:at]))

    def build(part: Any) -> Any:
        nonlocal at
        if not isinstance(part, list):
            return part
        kind, inner, *more = part
        if kind in ("tuple", "list", "dict"):
            return {"tuple": tuple, "list": list, "dict": dict}[kind](map(build, inner))
        start = at + -at % _ALIGN
        buffer = content[start : (at := start + inner)]
        if kind == "tensor":
            dtype = getattr(torch, more[0])
            return torch.frombuffer(buffer, dtype=dtype).view(more[1]) if inner else torch.empty(more[1], dtype=dtype)
        if kind == "pil":
            return Image.frombytes(more[0], tuple(more[1]), bytes(buffer))
        if kind == "bytes":
            return bytes(buffer)
        array = np.ndarray(more[1], more[0], buffer)
        return array if kind == "array" else array[()]

    return build(outline)
