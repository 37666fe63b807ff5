"""Route Pillow's decoding through the call cache, and record calls on RGB and L images as lazy ops."""

from speedtune.adapters.pillow import moving, recolouring, storage

PATCHES = [*storage.PATCHES, *moving.PATCHES, *recolouring.PATCHES]
