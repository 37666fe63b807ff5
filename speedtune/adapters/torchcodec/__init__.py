"""torchcodec's image, audio and video decoders."""

from speedtune.adapters.torchcodec import audio, video
from speedtune.fastpath.cached_calls import pure

_IMAGES = [
    pure(f"torchcodec.decoders._image_decoders:decode_{kind}", "decode_image", reads=True)
    for kind in ("image", "jpeg", "png", "webp", "avif")
]
PATCHES = [*_IMAGES, *audio.PATCHES, *video.PATCHES]
