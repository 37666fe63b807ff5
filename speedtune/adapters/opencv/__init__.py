"""OpenCV's image decoders and its video reader."""

from speedtune.adapters.opencv import capture, images

PATCHES = [*images.PATCHES, *capture.PATCHES]
