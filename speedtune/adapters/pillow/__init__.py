"""Pillow: decoding goes through the call cache, and calls on RGB and L images are recorded."""

from speedtune.adapters.pillow import colour, geometry, storage

PATCHES = [*storage.PATCHES, *geometry.PATCHES, *colour.PATCHES]
