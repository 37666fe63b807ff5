"""Compare each feature with the installed libraries. This runs once for a set of versions, in a process of its own."""

import ctypes
import io
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from speedtune.adapters import fast_path
from speedtune.cache.calls import CallCache
from speedtune.engines import opcodes
from speedtune.engines.kernels import Kernels
from speedtune.engines.kit import Facts, Kit
from speedtune.fastpath.scope import Scope
from speedtune.system.torch_internals import generator_address

Probe = Callable[[Image.Image], Any]

_SIZES = ((61, 47), (33, 90), (96, 64), (17, 19))
_BLURRED_SIZES = ((32, 32), (96, 96), (161, 120), (224, 224))
_NEED_DRAWS = ("crop_flip", "iou_crop", "to_tensor")
_SEED = 0x1234_5678_9ABC_DEF
_SEARCHED_BYTES = 256
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def find_facts(kernels: Kernels) -> Facts:
    """Detect how the installed libraries compute, and list the features whose results still differ from theirs."""
    probes = dict(_probes())

    def agrees(feature: str, facts: Facts) -> bool:
        others = set(probes) - {feature} - ({"draws"} - set(facts.unequal) if feature in _NEED_DRAWS else set())
        others -= {"decode"} if feature == "jpeg" else set()
        return _agrees(feature, probes[feature], Kit(kernels, facts), others)

    facts = Facts(twister_offset=_twister_offset())
    facts = replace(facts, resizes_down_first=not agrees("resize", facts))
    variants = (replace(facts, uniform_variant=variant) for variant in range((opcodes.FUSES | opcodes.WRAPS) + 1))
    facts = next((each for each in variants if agrees("draws", each)), replace(facts, unequal=["draws"]))
    return replace(facts, unequal=[feature for feature in probes if not agrees(feature, facts)])


def _twister_offset() -> int:
    """Return the seed's offset in a generator's C++ object, or 0 if the state after it has an unexpected layout."""
    generator = torch.Generator().manual_seed(_SEED)
    memory = ctypes.string_at(generator_address(generator), _SEARCHED_BYTES)
    at = memory.find(_SEED.to_bytes(8, "little"))
    left, _, position, first = np.frombuffer(memory, np.uint32, 4, at + 8) if 0 < at < _SEARCHED_BYTES - 24 else [0] * 4
    return at if (left, position, first) == (1, 0, _SEED & 0xFFFFFFFF) else 0


def _agrees(feature: str, probes: list[Probe], kit: Kit, others: set[str]) -> bool:
    rng = np.random.default_rng(0)
    sizes = _BLURRED_SIZES if feature == "blur" else _SIZES
    images = [Image.fromarray(rng.integers(20, 256, (height, width, 3), np.uint8)) for width, height in sizes]
    images += [image.convert("L") for image in images[:2]]
    images[0].info["note"] = ["kept"]

    def results() -> Iterator[Any]:
        torch.manual_seed(0)
        random.seed(0)
        for probe in probes:
            for image in images:
                yield _value(probe(image.copy()))
        yield torch.get_rng_state().numpy().tobytes(), random.getstate()

    try:
        wanted = list(results())
        with tempfile.TemporaryDirectory() as folder:
            with fast_path(scope := Scope(cache := CallCache(Path(folder), None), kit, off=others)):
                got = list(results())
            cache.close()
    except Exception:
        return False
    return got == wanted and scope.counts[feature] > 0


def _value(result: Any) -> Any:
    if isinstance(result, Image.Image):
        return type(result), result.mode, result.size, result.info, result.tobytes(), sorted(vars(result))
    if isinstance(result, torch.Tensor):
        return type(result), result.dtype, result.shape, result.stride(), result.numpy().tobytes()
    return result


def _method(name: str, *arguments: Any, **keywords: Any) -> Probe:
    return lambda image: getattr(image, name)(*arguments, **keywords)


def _reopened(kind: str, mode: str | None, image: Image.Image, **options: Any) -> Image.Image:
    image.convert(mode).save(file := io.BytesIO(), kind, **options)
    for _ in range(3):
        (opened := Image.open(io.BytesIO(file.getvalue()))).load()
        opened.tobytes()
    return opened


def _enhanced(kind: Any, factor: float, image: Image.Image) -> Image.Image:
    return kind(image).enhance(factor)


def _on_rgb(transform: Any) -> Probe:
    return lambda image: transform(image.convert("RGB"))


def _probes() -> Iterator[tuple[str, list[Probe]]]:
    yield "decode", [partial(_reopened, *each) for each in (("JPEG", None), ("PNG", None), ("PNG", "P"), ("PNG", "LA"))]
    ways = itertools.product(range(3), (False, True))
    yield "jpeg", [partial(_reopened, "JPEG", None, subsampling=way[0], progressive=way[1]) for way in ways]
    padded = [partial(ImageOps.expand, border=border, fill=0) for border in (3, (1, 2), (4, 0, -2, 5))]
    yield "crop", [*padded, *(_method("crop", box) for box in ((2, 3, 15, 11), (-4, -2, 70, 30), (1.5, 2.5, 9.5, 9)))]
    yield "transpose", [_method("transpose", method) for method in Image.Transpose]
    sizes = ((24, 24), (60, 13), (13, 60), (130, 101), (61, 20), (31, 45), (90, 40), (28, 79), (28, 80), (8, 12))
    yield "resize", [_method("resize", size, method) for size in sizes for method in range(5)]
    matrices = ((1, 0.3, 0, 0, 1, 0), (1, 0, 4.5, 0, 1, -3), (0.87, 0.5, -3.1, -0.5, 0.87, 9.2), (0.7, 0, 0, 0, 1.3, 2))
    methods = (opcodes.NEAREST, opcodes.BILINEAR, opcodes.BICUBIC)
    yield "affine", [_method("transform", (50, 45), 0, matrix, method) for matrix in matrices for method in methods]
    grey = partial(functional.rgb_to_grayscale, num_output_channels=3)
    yield "convert", [_method("convert", "L"), _method("convert", "RGB"), grey]
    tables: list[Probe] = [partial(ImageOps.solarize, threshold=99), partial(ImageOps.posterize, bits=3)]
    tables.append(lambda image: image.point([level * 7 % 256 for level in range(256)] * len(image.mode)))
    yield "levels", [ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert, *tables]
    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness
    yield "enhance", [partial(_enhanced, kind, factor) for kind in kinds for factor in (0, 0.1, 0.73, 1, 1.9)]
    yield "hue", [partial(functional.adjust_hue, hue_factor=factor) for factor in (-0.5, -0.07, 0, 0.31)]
    yield "permute", [_on_rgb(v2.RandomChannelPermutation())] * 4
    yield "box_blur", [_method("filter", ImageFilter.GaussianBlur(radius)) for radius in (0.1, 0.77, 2, 5.3)]
    blurs = (version.GaussianBlur(side, (0.5, 2.5)) for version in (v1, v2) for side in (3, (5, 9), 15, 23))
    yield "blur", list(map(_on_rgb, blurs))
    yield "draws", [*_drawing()] * 20
    yield "crop_flip", [*_crops_and_flips(v1), *_crops_and_flips(v2)]
    yield "iou_crop", [_with_boxes] * 20
    yield "to_tensor", [functional.to_tensor, *map(_on_rgb, _to_tensors())]


def _with_boxes(image: Image.Image) -> Any:
    corners = torch.rand(4, 2, 2).sort(1).values * torch.tensor(image.size)
    boxes = tv_tensors.BoundingBoxes(corners.reshape(4, 4), format="XYXY", canvas_size=image.size[::-1])
    cropped, kept = v2.RandomIoUCrop()(image, boxes)
    return _value(cropped), kept.tolist()


def _drawing() -> Iterator[Probe]:
    yield from (version.RandomResizedCrop(16, scale) for version in (v1, v2) for scale in ((0.08, 1), (0.9, 1)))
    yield from (v1.RandomCrop(12), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(0.3), v1.RandomGrayscale(0.5))
    yield from (v1.RandomApply([v1.RandomRotation(30)]), v1.ColorJitter(0.4, 0.4, 0, 0.1), v1.AutoAugment())
    yield from (v1.RandAugment(), v1.TrivialAugmentWide())
    yield lambda image: [v1.GaussianBlur.get_params(*bounds) for bounds in ((0.1, 2.0), (-7, 3.3), (1, 1.0000002))]


def _crops_and_flips(version: Any) -> Iterator[Probe]:
    crops = [version.RandomCrop((19, 16), padding, fill=9) for padding in (None, 4, [2], (0, 3), (1, 2, 3, 4))]
    for step in (*crops, version.RandomHorizontalFlip(), version.RandomVerticalFlip(0.7)):
        yield version.Compose([step])


def _to_tensors() -> Iterator[Probe]:
    scaled = v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _STD)
    yield v1.Compose([v1.ToTensor(), v1.Normalize(_MEAN, _STD)])
    yield v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)])
    yield from (v2.Compose([v2.PILToTensor(), *scaled]), v2.Compose([v2.ToImage(), *scaled, v2.ToPureTensor()]))
    for version, value in itertools.product((v1, v2), (0, "random", (0.1, 0.2, 0.3))):
        yield version.Compose([v1.ToTensor(), version.RandomErasing(0.8, value=value)])
    if find_spec("timm"):
        from timm.data import random_erasing, transforms

        erasing = random_erasing.RandomErasing(1, mode="pixel", max_count=2, device="cpu")
        yield from (v1.Compose([transforms.MaybeToTensor(), erasing]), v1.Compose([transforms.MaybePILToTensor()]))
