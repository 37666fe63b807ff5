"""Fast paths for torchvision's random draws, the ops that it does not leave to Pillow, to-tensor steps and decoders."""

from speedtune.adapters.torchvision import (
    compose,
    conversions,
    crops,
    decoders,
    detection,
    filters,
    pil_loader,
    random_steps,
)

_PARTS = compose, crops, decoders, detection, random_steps, pil_loader, filters, conversions
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
