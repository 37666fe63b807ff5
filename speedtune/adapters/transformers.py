"""Cache transformers' image processors and feature extractors by item. Its processors gain by calling these."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from speedtune.cache.calls import key_of
from speedtune.fastpath.cached_calls import Site, cached_call, cached_items, checked, side_effects, version_of
from speedtune.fastpath.fallback import or_else
from speedtune.fastpath.images import pixels_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope, using
from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import Description, are_identical, numerics
from speedtune.system.torch_internals import torch_is_plain

_SEPARABLE, _INSEPARABLE = b"yes", b"no"
_APART = "the parts of a BatchFeature"


def _taken_apart(result: Any) -> Any:
    """Return a `BatchFeature` as plain values. Two modules have a class of that name."""
    is_plain = type(result).__name__ == "BatchFeature" and type(result).__module__.startswith("transformers.")
    return (_APART, type(result).__module__, vars(result)) if is_plain else result


def _put_together(value: Any) -> Any:
    if type(value) is not tuple or not value or type(value[0]) is not str or value[0] != _APART:
        return value
    vars(result := object.__new__(sys.modules[value[1]].BatchFeature)).update(value[2])
    return result


def _joined(results: list[Any]) -> Any:
    parts = list(map(_put_together, results))
    parts[0].data = {name: _concatenated([part[name] for part in parts]) for name in parts[0]}
    return parts[0]


def _concatenated(parts: list[Any]) -> Any:
    """Concatenate one field of the items' results. With unequal shapes, the library would have padded them."""
    kind = type(parts[0])
    elements = [element for part in parts for element in part] if kind is list else parts
    if len({getattr(each, "shape", ())[kind is not list :] for each in elements}) != 1:
        raise Unknown
    if kind is torch.Tensor and not (first := parts[0]).is_contiguous():  # Whisper's mask is every 160th value.
        return first.new_empty_strided((len(parts), *first.shape[1:]), first.stride()).copy_(torch.cat(parts))
    return elements if kind is list else torch.cat(parts) if kind is torch.Tensor else np.concatenate(parts)


def _by_item(target: str, feature: str, are_separable: Callable[..., bool]) -> Patch:
    """Return a patch for a method that takes one item or a list of them, and returns a `BatchFeature`."""
    site = Site(feature, "transformers")

    def fast(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
        owner, given, *others = arguments
        if not site.is_open(scope) or scope.cache is None:
            return NotImplemented

        def call(items: Any) -> Any:
            with using(None):
                return patch.original(owner, items, *others, **keywords)

        def fields(items: Any) -> Any:
            return _taken_apart(call(items))

        try:
            settings = target, version_of("transformers"), numerics(), owner, others, keywords
            shared = key_of(Description("transformers").of(settings))
            is_list = type(given) is list
            keyed = [_as_key(scope, item) for item in (given if is_list else [given])]
            if is_list and not are_separable(given, *others):
                raise Unknown
        except Exception as error:
            site.fail(error)
            return NotImplemented
        if not is_list:
            result = cached_call(scope, site, lambda: (shared, "alone", keyed[0]), lambda: fields(given))
            return _put_together(result)
        verdict = scope.cache.read(question := key_of((shared, len(given))))
        if verdict != _SEPARABLE:
            site.fail()
        if verdict is None:
            before, whole = side_effects(), call(given)
            is_equal = side_effects() == before and _is_made_of(whole, lambda: _joined([fields([x]) for x in given]))
            scope.cache.write(question, _SEPARABLE if is_equal else _INSEPARABLE, has_returned=True)
            return whole
        try:
            results = verdict == _SEPARABLE and cached_items(scope, site, shared, keyed, lambda at: fields([given[at]]))
            joined = _joined(results) if results else NotImplemented
        except Exception as error:
            site.fail(error)
            scope.cache.write(question, _INSEPARABLE, has_returned=True)
            return NotImplemented
        return checked(scope, feature, joined, lambda: call(given), "transformers") if results else NotImplemented

    return (patch := Patch(target, fast, None, has_effects=True))


def _as_key(scope: Scope, item: Any) -> Any:
    """Return an image's lazy pixels, which keep their key when the library materialises the image."""
    if isinstance(item, Image.Image):
        return pixels_of(scope, item) or item
    if type(item) not in (np.ndarray, torch.Tensor):  # A string would be a path or a URL.
        raise Unknown
    return item


def _is_made_of(whole: Any, from_items: Callable[[], Any]) -> bool:
    """Return whether the items' results make up the batch's, in every byte and stride."""
    return or_else(lambda: are_identical(whole, from_items(), "transformers"), False)


def _are_images(images: list[Any], *others: Any) -> bool:
    """The library infers the channels' axis from the first image alone, so it must be plain in all."""
    if all(isinstance(image, Image.Image) and image.mode == "RGB" and min(image.size) > 4 for image in images):
        return bool(images)
    return len({(type(each), each.dtype, *(min(side, 5) for side in each.shape)) for each in images}) == 1


def _have_a_fixed_length(waves: list[Any], *others: Any) -> bool:
    return all(type(wave) is np.ndarray and wave.ndim == 1 for wave in waves)


def _are_padded_alone(waves: list[Any], truncation: Any, *others: Any) -> bool:
    is_fixed = truncation is True and "max_length" in [each for each in others if type(each) is str]
    return _have_a_fixed_length(waves) if is_fixed else _are_equally_long(waves)


def _are_equally_long(waves: list[Any], *others: Any) -> bool:
    return _have_a_fixed_length(waves) and len(set(map(len, waves))) == 1


def _are_token_ids(rows: Any) -> bool:
    return type(rows) is list and all(type(row) is list and type(row[0]) is int for row in rows)


def _to_tensors(scope: Scope, self: Any, tensor_type: Any, prepend_batch_axis: Any) -> Any:
    """Convert the lists of token ids through NumPy, which reads them several times as fast as torch does."""
    if tensor_type == "pt" and prepend_batch_axis is False and type(self.data) is dict and torch_is_plain():
        arrays = {name: np.array(rows) for name, rows in self.data.items() if _are_token_ids(rows)}
        if len(arrays) == len(self.data) and all(array.dtype == np.int64 for array in arrays.values()):
            self.data.update({name: torch.tensor(array) for name, array in arrays.items()})
            return self
    return NotImplemented


_EXTRACTORS = {
    "whisper:Whisper": _are_padded_alone,
    "audio_spectrogram_transformer:AST": _have_a_fixed_length,
    "seamless_m4t:SeamlessM4T": _are_equally_long,
    "speech_to_text:Speech2Text": _are_equally_long,
}
PATCHES = [
    _by_item(f"transformers.image_processing_utils:BaseImageProcessor.{name}", "image_processor", _are_images)
    for name in ("__call__", "preprocess")
]
PATCHES.append(Patch("transformers.tokenization_utils_base:BatchEncoding.convert_to_tensors", _to_tensors, "token_ids"))
for _name, _are_separable in _EXTRACTORS.items():
    _model, _class = _name.split(":")
    _module = f"transformers.models.{_model}.feature_extraction_{_model}"
    PATCHES.append(_by_item(f"{_module}:{_class}FeatureExtractor.__call__", "feature_extractor", _are_separable))
