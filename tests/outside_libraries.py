"""Libraries that go wrong in each way, for installing by entry point."""

import ctypes
import os

import torch
from PIL import Image
from torch.utils._pytree import tree_map_only

from speedtune.libraries.torch import Torch


class Missing(Torch):
    name = "missing"
    distributions = ("no-such-distribution",)
    install = "pip install the-missing-one"


class Outdated(Torch):
    name = "outdated"
    versions = "<1"
    install = "pip install the-old-one"


class Unimportable(Torch):
    name = "unimportable"
    module = "no_such_module"
    install = "pip install the-module"


class Nameless(Torch):
    name = "nameless"
    format = object()


class Crashing(Torch):
    name = "crashing"

    def load(self):
        ctypes.string_at(0)


class Tampering(Torch):
    layouts = ("decoded",)

    def open(self, plan, copy):
        reader = super().open(plan, copy)
        honest = reader.epoch
        reader.epoch = lambda tasks: (self.tamper(batch) for batch in honest(tasks))
        return reader


class Darkening(Tampering):
    name = "darkening"

    def tamper(self, batch):
        darker = tree_map_only(Image.Image, lambda image: image.point(lambda level: 0.9 * level), batch.batch)
        return batch._replace(batch=tree_map_only(torch.Tensor, self._darken, darker))

    @staticmethod
    def _darken(tensor):
        return (tensor * 0.9).to(tensor.dtype) if tensor.ndim > 1 else tensor


class Relabelling(Tampering):
    name = "relabelling"

    def tamper(self, batch):
        return batch._replace(batch=tree_map_only((int, torch.Tensor), self._relabel, batch.batch))

    @staticmethod
    def _relabel(value):
        return value + 1 if getattr(value, "ndim", 0) < 2 else value


class Compiling(Torch):
    name = "compiling"
    layouts = ("decoded",)
    compiled = False

    def warm(self, plan, copy):
        with open(os.environ["COMPILE_LOG"], "a") as log:
            log.write("compiled\n")
        self.compiled = True

    def open(self, plan, copy):
        assert self.compiled
        return super().open(plan, copy)
