"""torchvision: its draws, the ops that it does not leave to Pillow, the steps that make tensors, and its decoders."""

from speedtune.adapters.torchvision import compose, decoders, draws, pixels, steps

PATCHES = [*compose.PATCHES, *decoders.PATCHES, *draws.PATCHES, *pixels.PATCHES, *steps.PATCHES]
