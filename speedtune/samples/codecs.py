"""One codec for each kind of leaf: a value as a description and bytes, and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, ClassVar, NamedTuple
from uuid import UUID

import numpy as np
import torch
from PIL import Image

from speedtune.errors import UnsupportedError
from speedtune.samples.schema import Kind
from speedtune.system import vision

_NUMBERS = {"bool": "?", "int": "<i8", "float": "<f8", "complex": "<c16"}
"""This maps each of Python's number types to the dtype that stores it."""
_LIST = "list of "


class Leaf(NamedTuple):
    """All that a codec needs to decode a value's bytes. `extra` holds plain values, such as the format of boxes."""

    dtype: str
    shape: Sequence[int]
    extra: Any = None


class Codec(ABC):
    kind: ClassVar[Kind]

    @abstractmethod
    def takes(self, value: Any) -> bool: ...

    @abstractmethod
    def encode(self, value: Any) -> tuple[Leaf, bytes]: ...

    @abstractmethod
    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        """Return the decoded value. It may share memory with `content`, so the caller must give that up."""

    def stacked_dtype(self, leaf: Leaf) -> torch.dtype | None:
        """Return the dtype of the tensor if `default_collate` just concatenates such values' bytes, or else None."""
        return None


def _torch_dtype(dtype: str) -> torch.dtype | None:
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None


def _fits(number: Any) -> bool:
    return type(number) is not int or -(2**63) <= number < 2**63


class NumberCodec(Codec):
    """The codec for Python's numbers, None and NumPy's scalars."""

    kind = "number"

    def takes(self, value: Any) -> bool:
        is_numpy = isinstance(value, np.generic) and value.dtype.kind in "biufcmM"
        return value is None or type(value) in (bool, int, float, complex) or is_numpy

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        if isinstance(value, np.generic):
            return Leaf(value.dtype.str, ()), value.tobytes()
        if value is None or not _fits(value):
            return Leaf("None" if value is None else "long", (), value), b""
        return Leaf(name := type(value).__name__, ()), np.array(value, _NUMBERS[name]).tobytes()

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        if leaf.dtype in _NUMBERS:
            return np.frombuffer(content, _NUMBERS[leaf.dtype]).item()
        return np.frombuffer(content, leaf.dtype)[0] if len(content) else leaf.extra

    def stacked_dtype(self, leaf: Leaf) -> torch.dtype | None:
        return None if leaf.dtype in ("None", "long", "complex") else _torch_dtype(_NUMBERS.get(leaf.dtype, leaf.dtype))


class TextCodec(Codec):
    kind = "text"

    def takes(self, value: Any) -> bool:
        return type(value) in (str, np.str_)

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        return Leaf(type(value).__name__, (len(value),)), value.encode("utf-8", "surrogatepass")

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        text = str(content, "utf-8", "surrogatepass")
        return text if leaf.dtype == "str" else np.str_(text)


class BytesCodec(Codec):
    kind = "bytes"
    _TYPES: ClassVar[dict[str, Any]] = {kind.__name__: kind for kind in (bytes, bytearray, np.bytes_)}

    def takes(self, value: Any) -> bool:
        return type(value) in self._TYPES.values()

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        return Leaf(type(value).__name__, (len(value),)), bytes(value)

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        return self._TYPES[leaf.dtype](bytes(content))


class ValueCodec(Codec):
    """The codec for the other values that a table holds, such as decimals and dates. pyarrow does the work."""

    kind = "value"
    _TYPES = ("Decimal", "MonthDayNano", "Timedelta", "Timestamp", "UUID", "date", "datetime", "time", "timedelta")

    def takes(self, value: Any) -> bool:
        with suppress(ImportError, ValueError, TypeError, NotImplementedError, OverflowError):
            leaf, content = self.encode(value) if type(value).__name__ in self._TYPES else (None, b"")
            return leaf is not None and repr(self.decode(leaf, memoryview(content))) == repr(value)
        return False

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        import pyarrow

        if (name := type(value).__name__) in ("Decimal", "UUID"):
            return Leaf(name, ()), str(value).encode()
        kind = pyarrow.infer_type([value])
        if name in ("Timestamp", "Timedelta"):
            kind = pyarrow.timestamp("ns", kind.tz) if name == "Timestamp" else pyarrow.duration("ns")
        batch = pyarrow.record_batch([pyarrow.array([value], kind)], [name])
        return Leaf(name, ()), batch.schema.serialize().to_pybytes() + batch.serialize().to_pybytes()

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        import pyarrow

        if leaf.dtype in ("Decimal", "UUID"):
            return (Decimal if leaf.dtype == "Decimal" else UUID)(str(content, "ascii"))
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        return pyarrow.ipc.open_stream(bytes(content), options=options).read_next_batch()[0][0].as_py()


class ArrayCodec(Codec):
    """The codec for NumPy arrays, and for lists of one Python number type, such as token ids."""

    kind = "array"

    def takes(self, value: Any) -> bool:
        if type(value) is list:
            types = set(map(type, value))
            return (
                not value or types in ({bool}, {float}) or (types == {int} and _fits(min(value)) and _fits(max(value)))
            )
        return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufcmMSU"

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        if isinstance(value, list):
            name = type(value[0]).__name__ if value else "int"
            return Leaf(_LIST + name, (len(value),)), np.array(value, _NUMBERS[name]).tobytes()
        return Leaf(value.dtype.str, value.shape), value.tobytes()

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        if leaf.dtype.startswith(_LIST):
            return np.frombuffer(content, _NUMBERS[leaf.dtype.removeprefix(_LIST)]).tolist()
        return np.ndarray(tuple(leaf.shape), leaf.dtype, content)

    def stacked_dtype(self, leaf: Leaf) -> torch.dtype | None:
        return None if leaf.dtype.startswith(_LIST) else _torch_dtype(leaf.dtype)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class TensorCodec(Codec):
    """The codec for plain tensors, and for torchvision's subclasses with their attributes."""

    kind: ClassVar[Kind] = "tensor"
    subclasses: ClassVar[tuple[str, ...]] = ("Tensor", "Video", "KeyPoints")

    def takes(self, value: Any) -> bool:
        kind = type(value)
        if not isinstance(value, torch.Tensor) or kind.__name__ not in self.subclasses:
            return False
        return _is_dense(value) and (kind is torch.Tensor or kind is getattr(vision.tv_tensors, kind.__name__, None))

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        extra = None
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy may have no equivalent.
                return Leaf(str(value.dtype).removeprefix("torch."), tuple(value.shape)), value.numpy().tobytes()
        else:
            extra = [type(value).__name__, {name: getattr(each, "name", each) for name, each in vars(value).items()}]
        plain = value.as_subclass(torch.Tensor).detach().cpu().resolve_conj().resolve_neg()
        flat = plain.reshape(-1).clone(memory_format=torch.contiguous_format)
        leaf = Leaf(str(value.dtype).removeprefix("torch."), tuple(value.shape), extra)
        return leaf, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        dtype, shape = getattr(torch, leaf.dtype), tuple(leaf.shape)
        tensor = torch.frombuffer(content, dtype=dtype).view(shape) if len(content) else torch.empty(shape, dtype=dtype)
        if leaf.extra is None:
            return tensor
        name, attributes = leaf.extra
        tensor = tensor.as_subclass(getattr(vision.tv_tensors, self.subclasses[self.subclasses.index(name)]))
        vars(tensor).update({key: tuple(each) if isinstance(each, list) else each for key, each in attributes.items()})
        return tensor

    def stacked_dtype(self, leaf: Leaf) -> torch.dtype | None:
        return getattr(torch, leaf.dtype) if leaf.extra is None else None


class BoxesCodec(TensorCodec):
    kind = "boxes"
    subclasses = ("BoundingBoxes",)

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        boxes = super().decode(leaf, content)
        boxes.format = vision.tv_tensors.BoundingBoxFormat[boxes.format]
        return boxes


class ImageCodec(TensorCodec):
    """The codec for PIL images, which it stores as pixels, and for torchvision's `Image`."""

    kind: ClassVar[Kind] = "image"
    subclasses: ClassVar[tuple[str, ...]] = ("Image",)

    def takes(self, value: Any) -> bool:
        return isinstance(value, Image.Image) or super().takes(value)

    def encode(self, value: Any) -> tuple[Leaf, bytes]:
        if not isinstance(value, Image.Image):
            return super().encode(value)
        pixels = value.tobytes()
        mode = value.palette.mode if value.palette else "RGB"
        palette, clear = bytes(value.getpalette(mode) or ()), value.info.get("transparency")
        extra = {"palette": [mode, len(palette)], "transparency": clear.hex() if isinstance(clear, bytes) else clear}
        return Leaf(value.mode, (value.height, value.width), extra), palette + pixels

    def decode(self, leaf: Leaf, content: memoryview) -> Any:
        if not isinstance(leaf.extra, dict):
            return super().decode(leaf, content)
        (mode, length), clear = leaf.extra["palette"], leaf.extra["transparency"]
        image = Image.frombytes(leaf.dtype, (leaf.shape[1], leaf.shape[0]), bytes(content[length:]))
        if length:
            image.putpalette(bytes(content[:length]), mode)
        if clear is not None:
            as_it_was = bytes.fromhex(clear) if isinstance(clear, str) else clear
            image.info["transparency"] = tuple(clear) if isinstance(clear, list) else as_it_was
        return image


class MaskCodec(ImageCodec):
    """The codec for torchvision's `Mask`, and for PIL palette images, the usual form of segmentation masks."""

    kind = "mask"
    subclasses = ("Mask",)

    def takes(self, value: Any) -> bool:
        return value.mode == "P" if isinstance(value, Image.Image) else super().takes(value)


CODECS: dict[str, Codec] = {
    codec.kind: codec()
    for codec in (
        NumberCodec,
        TextCodec,
        TensorCodec,
        ArrayCodec,
        MaskCodec,
        ImageCodec,
        BoxesCodec,
        BytesCodec,
        ValueCodec,
    )
}


_USUAL = {torch.Tensor: CODECS["tensor"], np.ndarray: CODECS["array"]}


def codec_for(value: Any) -> Codec:
    if (usual := _USUAL.get(type(value))) and usual.takes(value):
        return usual
    for codec in CODECS.values():
        if codec.takes(value):
            return codec
    kind = f"{type(value).__name__} of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise UnsupportedError(f"its samples hold a {kind}, which cannot be stored")
