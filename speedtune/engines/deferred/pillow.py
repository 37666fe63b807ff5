"""Those of Pillow's functions that would look at a deferred image's pixels."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import ImageEnhance

from speedtune.engines.deferred.calls import Call
from speedtune.engines.deferred.images import as_deferred, settled
from speedtune.pipeline import opcodes as op
from speedtune.system.patches import Hook, Hooks

_ENHANCERS = {"Brightness": op.BRIGHTNESS, "Contrast": op.CONTRAST, "Color": op.SATURATION, "Sharpness": op.SHARPNESS}
_MOST_FACTOR = 1000


def _enhancer(name: str) -> Hook:
    kind = getattr(ImageEnhance, name)

    def enhance(image: Any, factor: Any) -> Any:
        result = None
        if isinstance(factor, numbers.Real) and abs(float(factor)) < _MOST_FACTOR and (ours := as_deferred(image)):
            row = _ENHANCERS[name], float(factor), op.PILLOW
            result = ours.then(Call((row,), lambda real: kind(real).enhance(factor)))
        if result:
            return result
        enhancer = object.__new__(kind)
        getattr(kind.__init__, "unpatched", kind.__init__)(enhancer, settled(image))
        return enhancer.enhance(factor)

    def start(original: Callable[..., None], enhancer: Any, image: Any) -> None:
        if type(enhancer) is kind and (ours := as_deferred(image)):
            enhancer.image, enhancer.enhance = image, partial(enhance, ours.copy())
        else:
            original(enhancer, image)

    return start


def _operation(opcode: int, value_of: Callable[..., float | None]) -> Hook:
    def hook(original: Callable[..., Any], image: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            value = value_of(*arguments, **keywords)
        except TypeError:
            value = None
        call = Call(((opcode, value or 0.0, op.PILLOW),), lambda real: original(real, *arguments, **keywords))
        ours = None if value is None else as_deferred(image)
        return (ours and ours.then(call)) or original(image, *arguments, **keywords)

    return hook


HOOKS: Hooks = {
    **{f"PIL.ImageEnhance:{name}.__init__": _enhancer(name) for name in _ENHANCERS},
    "PIL.ImageOps:autocontrast": _operation(op.AUTOCONTRAST, lambda: 0.0),
    "PIL.ImageOps:equalize": _operation(op.EQUALIZE, lambda: 0.0),
    "PIL.ImageOps:invert": _operation(op.SOLARIZE, lambda: 0.0),
    "PIL.ImageOps:solarize": _operation(
        op.SOLARIZE, lambda threshold=128: threshold + 0.0 if abs(threshold) < 1e6 else None
    ),
    "PIL.ImageOps:posterize": _operation(
        op.POSTERIZE, lambda bits: bits if type(bits) is int and 1 <= bits <= 8 else None
    ),
}
