"""Fuse `RandomCrop` and the random flips inside a `Compose`. On small images, call overhead is most of their cost."""

from functools import partial
from typing import Any

from PIL import Image, ImageOps

from speedtune.adapters.torchvision.conversions import V2_METHODS
from speedtune.engines import opcodes
from speedtune.engines.draws import Draws, as_float32
from speedtune.fastpath.drawing import draws_of, is_number
from speedtune.fastpath.images import copied_info, fits, lazy_image, pixels_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.pixels import Pixels
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import know

_FEATURE = "crop_flip"
_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
_LAYERS = ("torchvision.transforms.functional", "torchvision.transforms._functional_pil")
_WIDEST_PADDING = 1024

Edges = tuple[int, int, int, int]
"""The order is left, top, right, bottom."""


def _padded_crop(image: Image.Image, edges: Edges, level: int, box: Edges) -> Image.Image:
    return ImageOps.expand(image, edges, (level,) * 3 if image.mode == "RGB" else level).crop(box)


def _spare(step: Any, pixels: Pixels, edges: Edges, level: Any) -> tuple[int, int] | None:
    """Return how much wider and taller the padded image is than the crop, or None for unsupported settings."""
    if type(step.size) not in (tuple, list) or [*map(type, (*step.size, *edges, level))] != [int] * 7:
        return None
    if step.padding_mode != "constant" or min(edges) < 0 or max(edges) > _WIDEST_PADDING or not 0 <= level <= 255:
        return None
    (height, width), limit = step.size, Image.MAX_IMAGE_PIXELS
    spare = pixels.size[0] + edges[0] + edges[2] - width, pixels.size[1] + edges[1] + edges[3] - height
    is_plain = fits((width, height)) and (limit is None or width * height <= limit)
    return spare if is_plain and min(spare) >= 0 and max(spare) > 0 else None


def _cropped(step: Any, pixels: Pixels, edges: Edges, level: int, top: int, left: int, info: Any) -> Image.Image:
    height, width = step.size
    corner = left - edges[0], top - edges[1]
    program = (opcodes.CROP, 3, width, height, len(pixels.mode), *corner, opcodes.packed(level, level, level))
    redo = _padded_crop, edges, level, (left, top, left + width, top + height)
    return lazy_image(pixels.then(_FEATURE, pixels.mode, (width, height), program, *redo), info)


def _inputs(scope: Scope, image: Any) -> tuple[Pixels, Draws] | None:
    pixels = pixels_of(scope, image)
    return (pixels, draws) if pixels and (draws := draws_of(scope)) else None


def _crop(scope: Scope, step: Any, image: Any) -> Image.Image | None:
    padding = step.padding
    given = tuple(padding) if type(padding) in (tuple, list) else (0 if padding is None else padding,)
    if len(given) not in (1, 2, 4) or not (inputs := _inputs(scope, image)):
        return None
    (pixels, draws), edges = inputs, given * (4 // len(given))
    if not (spare := _spare(step, pixels, edges, step.fill)):
        return None
    top, left = draws.below(spare[1] + 1), draws.below(spare[0] + 1)
    return _cropped(step, pixels, edges, step.fill, top, left, copied_info(image) if padding is None else {})


def _crop_v2(scope: Scope, step: Any, image: Any) -> Image.Image | None:
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    if type(step._fill) is not dict or step._fill.keys() != {"others"} or not (inputs := _inputs(scope, image)):
        return None
    (pixels, draws), edges, level = inputs, (left, top, right, bottom), step._fill["others"]
    if not (spare := _spare(step, pixels, edges, level)):
        return None
    top, left = spare[1] and draws.below(spare[1] + 1), spare[0] and draws.below(spare[0] + 1)
    return _cropped(step, pixels, edges, level, top, left, {} if any(edges) else copied_info(image))


def _flip(method: int, scope: Scope, step: Any, image: Any) -> Image.Image | None:
    if not is_number(step.p) or not (inputs := _inputs(scope, image)):
        return None
    pixels, draws = inputs
    if draws.rand() >= as_float32(step.p):
        return image
    program = (opcodes.TRANSPOSE, 1, *pixels.size, len(pixels.mode), method)
    made = pixels.then(_FEATURE, pixels.mode, pixels.size, program, Image.Image.transpose, method)
    return lazy_image(made, copied_info(image))


def _layers(*names: str) -> list[str]:
    return [f"{module}:{name}" for module in _LAYERS for name in names]


_CROPPING = [*_layers("pad", "crop", "get_dimensions"), "PIL.ImageOps:expand", "PIL.Image:Image.crop"]
know(f"{_V1}:RandomCrop", _crop, ["forward", "get_params"], *_CROPPING, feature=_FEATURE)
_V2_CROPPING = [*_CROPPING, f"{_V2}.functional:pad", f"{_V2}.functional:crop"]
know(f"{_V2}._geometry:RandomCrop", _crop_v2, V2_METHODS, *_V2_CROPPING, feature=_FEATURE)
for _method, _way in enumerate(("Horizontal", "Vertical")):
    _flipping = [*_layers(f"{_way[0].lower()}flip"), "PIL.Image:Image.transpose"]
    know(f"{_V1}:Random{_way}Flip", partial(_flip, _method), ["forward"], *_flipping, feature=_FEATURE)
    _flipping.append(f"{_V2}.functional:{_way.lower()}_flip")
    know(f"{_V2}._geometry:Random{_way}Flip", partial(_flip, _method), V2_METHODS, *_flipping, feature=_FEATURE)

PATCHES: list[Patch] = []
