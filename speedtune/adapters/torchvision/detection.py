"""Draw `RandomIoUCrop`'s box with NumPy's float32 arithmetic. torchvision makes dozens of tensors for each attempt."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from speedtune.fastpath.drawing import draws_of, is_number
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope

_GEOMETRY, _FLOAT = "torchvision.transforms.v2._geometry", np.float32
_ZERO, _FARTHEST = _FLOAT(0), 1e9


def _iou_crop(scope: Scope, self: Any, flat_inputs: Any) -> Any:
    found = [each for each in flat_inputs if isinstance(each, tv_tensors.BoundingBoxes)]
    settings = self.min_scale, self.max_scale, self.min_aspect_ratio, self.max_aspect_ratio
    if type(self) is not v2.RandomIoUCrop or list(map(type, found)) != [tv_tensors.BoundingBoxes]:
        return NotImplemented
    if (
        type(self.options) not in (list, tuple)
        or not self.options
        or not all(map(is_number, (*settings, *self.options)))
    ):
        return NotImplemented
    boxes = found[0].as_subclass(torch.Tensor)
    is_plain = boxes.dtype is torch.float32 and boxes.is_cpu and not boxes.requires_grad and boxes.ndim == 2
    if not is_plain or found[0].format is not tv_tensors.BoundingBoxFormat.XYXY or not (draws := draws_of(scope)):
        return NotImplemented
    height, width = v2.query_size(flat_inputs)
    corners = np.array(boxes.tolist(), _FLOAT).reshape(-1, 4)
    if not np.abs(corners).max(initial=0) < _FARTHEST or not 0 <= self.min_scale <= self.max_scale <= 1:
        return NotImplemented
    centres, rows = (_FLOAT(0.5) * (corners[:, :2] + corners[:, 2:])).tolist(), list(map(tuple, corners))
    least, spread = _FLOAT(self.min_scale), _FLOAT(self.max_scale - self.min_scale)
    while (overlap := self.options[draws.below(len(self.options))]) < 1.0:
        for _ in range(self.trials):
            across = int((least + spread * _FLOAT(draws.rand())) * _FLOAT(width))
            down = int((least + spread * _FLOAT(draws.rand())) * _FLOAT(height))
            if not self.min_aspect_ratio <= across / down <= self.max_aspect_ratio:
                continue
            left = int(_FLOAT(width - across) * _FLOAT(draws.rand()))
            top = int(_FLOAT(height - down) * _FLOAT(draws.rand()))
            right, bottom = left + across, top + down
            inside = [left < x < right and top < y < bottom for x, y in centres]
            if any(inside) and _overlaps(compress(rows, inside), (left, top, right, bottom), _FLOAT(overlap)):
                box = {"top": top, "left": left, "height": down, "width": across}
                return {**box, "is_within_crop_area": torch.tensor(inside)}
    return {}


def _overlaps(boxes: Iterable[Any], crop: tuple[int, ...], least: Any) -> bool:
    """Return whether a box's intersection over union with the crop reaches `least`, in `box_iou`'s order of steps."""
    left, top, right, bottom = map(_FLOAT, crop)
    for x1, y1, x2, y2 in boxes:
        shared = max(min(x2, right) - max(x1, left), _ZERO) * max(min(y2, bottom) - max(y1, top), _ZERO)
        union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
        if not union or shared / union >= least:
            return True
    return False


_SKIPPED = [f"{_GEOMETRY}:{name}" for name in ("box_iou", "get_bounding_boxes", "query_size")]
PATCHES = [Patch(f"{_GEOMETRY}:RandomIoUCrop.make_params", _iou_crop, "iou_crop", _SKIPPED, has_effects=True)]
