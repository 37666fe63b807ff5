"""Cache the results of the CPU image decoders in `torchvision.io`."""

from speedtune.fastpath.cached_calls import pure

_MODULE = "torchvision.io.image"
_SKIPPED = {
    "read_image": ["read_file", "decode_image"],
    "decode_image": ["read_file"],
    "decode_png": [],
    "decode_jpeg": [],
}
PATCHES = [
    pure(f"{_MODULE}:{name}", "decode_image", [f"{_MODULE}:{each}" for each in skipped], reads=True)
    for name, skipped in _SKIPPED.items()
]
