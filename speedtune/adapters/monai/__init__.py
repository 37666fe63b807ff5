"""Cache what a `Compose` makes with MONAI's own deterministic transforms, up to the first step of any other kind."""

import os
import sys
import threading
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

from monai import transforms
from monai.data import get_track_meta

from speedtune.adapters.monai.plain import Converter, settings_of
from speedtune.fastpath.cached_calls import Site, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import Unknown, stamp_of, stands_alone
from speedtune.fastpath.values import Content, Description, is_unpatched, numerics

_PURE = """AdjustContrast AsChannelLast AsDiscrete BorderPad CastToType CenterScaleCrop CenterSpatialCrop
ClassesToIndices ConcatItems ConvertToMultiChannelBasedOnBratsClasses CopyItems CropForeground DeleteItems DivisiblePad
EnsureChannelFirst EnsureType FgBgToIndices Flip GaussianSharpen GaussianSmooth HistogramNormalize Identity LabelToMask
MapLabelValue MaskIntensity MedianSmooth NormalizeIntensity Orientation RepeatChannel ResampleToMatch Resize
ResizeWithPadOrCrop Rotate Rotate90 ScaleIntensity ScaleIntensityRange ScaleIntensityRangePercentiles SelectItems
ShiftIntensity Spacing SpatialCrop SpatialPad SqueezeDim StdShiftIntensity ThresholdIntensity ToNumpy ToTensor
Transpose Zoom"""
_CROPS = "RandCropByLabelClasses RandCropByPosNegLabel RandSpatialCrop RandSpatialCropSamples RandScaleCrop"
_READERS = ("nibabel", "PIL", "itk", "pydicom", "nrrd", "scipy")
_STEPS, _INDICES = Site("monai", "monai"), Site("monai_indices", "monai")
_fresh = threading.local()
"""While a crop of MONAI's follows the cached steps, `origin` has their key, and the name of each result by its `id`."""


def _is_one_of(step: Any, names: str) -> bool:
    """Return whether a step has one of these names, or is the dictionary form of one."""
    name = type(step).__name__
    return not {name, name.removesuffix("d")}.isdisjoint(names.split())


def _known_steps(steps: Any) -> int:
    """Count the first steps that are known. One that loads must come first, so that its files are known too."""
    for count, step in enumerate(steps):
        may_load = all(_is_one_of(each, "LoadImage") for each in steps[: count + 1])
        if not (may_load or _is_one_of(step, _PURE)) or type(step) is not getattr(transforms, type(step).__name__):
            return count
        try:
            Description().of(settings_of(step, []))
        except Unknown:
            return count
    return len(steps)


def _stamps(paths: Any) -> Any:
    if type(paths) in (list, tuple):
        return list(map(_stamps, paths))
    if type(paths) not in (str, PosixPath) or str(paths).startswith("~"):
        raise Unknown
    if os.path.isdir(paths):  # This is a DICOM series.
        return [(name, _stamps(os.path.join(paths, name))) for name in sorted(os.listdir(paths))]
    if not os.path.isfile(paths) or not stands_alone(paths):
        raise Unknown
    return stamp_of(str(paths)), Content(b"", is_settled=True)


def _files_of(step: Any, data: Any) -> Any:
    if not _is_one_of(step, "LoadImage"):
        return None
    return _stamps([data[key] for key in step.keys if key in data] if hasattr(step, "keys") else data)


def _through_cache(call: Any, converter: Converter, compute: Callable[[], Any], *, is_cropped: bool) -> Any:
    result = call.make(compute, lambda made: (converter.plain(made), converter.tensors if is_cropped else ()))
    return converter.restored(result) if call.is_hit else result


def _compose(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
    data, steps, map_items, unpack_items, start, end, lazy, overrides, is_threaded, logs = arguments
    if start != 0 or end is not None or logs or is_threaded or type(data) is tuple or not _STEPS.is_open(scope):
        return NotImplemented
    if not (count := _known_steps(steps)):
        return NotImplemented
    objects: list[Any] = []

    def inputs() -> Any:
        objects.clear()
        versions = [version_of(name) for name in ("monai", *_READERS) if name in sys.modules]
        variables = [pair for pair in os.environ.items() if "MONAI" in pair[0]]
        files, settings = [_files_of(step, data) for step in steps[:count]], settings_of(list(steps[:count]), objects)
        how = map_items, unpack_items, lazy, overrides, get_track_meta()
        return versions, variables, numerics(), how, settings, files, data

    def apply(some: Any, value: Any) -> Any:
        for step in some:
            value = transforms.apply_transform(step, value, map_items, unpack_items, lazy=lazy, overrides=overrides)
        return value

    if (call := _STEPS.look_up(scope, inputs)) is None:
        return NotImplemented
    following = steps[count : count + 1]
    is_cropped = any(_is_one_of(step, _CROPS) and is_unpatched(type(step), "monai") for step in following)
    result = _through_cache(call, Converter(objects, data), lambda: apply(steps[:count], data), is_cropped=is_cropped)
    if is_cropped and type(result) is dict:
        try:
            _fresh.origin = call.key, {id(each): name for name, each in result.items()}
            result, count = apply(following, result), count + 1
        finally:
            del _fresh.origin
    # The library's loop also applies any operations that are still pending, even after no step.
    return _COMPOSE.original(result, steps[count:], *arguments[2:])


def _indices(name: str) -> Patch:
    """Return the patch of a function that lists a label's voxels, from which a crop draws its centre."""

    def fast(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
        if not hasattr(_fresh, "origin") or not _INDICES.is_open(scope):
            return NotImplemented
        key, names = _fresh.origin
        given = [[names[id(each)]] if hasattr(each, "shape") and id(each) in names else each for each in arguments]
        if (call := _INDICES.look_up(scope, lambda: (name, key, given, keywords, Content(b"", True)))) is None:
            return NotImplemented
        return _through_cache(call, Converter([]), lambda: patch.original(*arguments, **keywords), is_cropped=True)

    return (patch := Patch(f"monai.transforms.utils:{name}", fast, None, has_effects=True))


_COMPOSE = Patch("monai.transforms.compose:execute_compose", _compose, None, has_effects=True)
PATCHES = [_COMPOSE, _indices("map_binary_to_indices"), _indices("map_classes_to_indices")]
