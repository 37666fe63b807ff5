"""Pillow: decoding goes through the call cache, and calls on RGB and L images are recorded."""

from speedtune.adapters.pillow import moving, recolouring, storage

PATCHES = [*storage.PATCHES, *moving.PATCHES, *recolouring.PATCHES]
