"""torchvision: its draws, the ops that it does not leave to Pillow, the steps that make tensors, and its decoders."""

from speedtune.adapters.torchvision import compose, crops, decoders, draws, folder, pixels, steps

PATCHES = [patch for part in (compose, crops, decoders, draws, folder, pixels, steps) for patch in part.PATCHES]
