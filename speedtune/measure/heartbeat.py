"""Send heartbeats from inside a model's step, since a detector's step on a CPU can outlast `hang_timeout`."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from speedtune.system.torch_internals import is_compiled, is_compiling

_QUICK_SECONDS = 0.5
_LONGEST_COMPILATION = 3600.0


def with_progress(
    step: Callable[[Any], object], model: torch.nn.Module, beat: Callable[[], object]
) -> Callable[[Any], None]:
    """Wrap `step` so that each layer beats, forward and backward, until a step is so quick that hooks would skew it."""

    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():  # Under torch.compile, a beat would break the graph.
            beat()

    weights = [each for each in model.parameters() if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
    hooks = [layer.register_forward_hook(hook) for layer in _layers(model)]
    hooks += [weight.register_hook(hook) for weight in weights]

    def watched(batch: Any) -> None:
        began = time.monotonic()
        step(batch)
        if time.monotonic() - began < _QUICK_SECONDS:
            while hooks:
                hooks.pop().remove()

    return watched


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the layers that run eagerly. Removing a compiled layer's hooks would recompile it during the timing."""
    if not (isinstance(module, torch.jit.ScriptModule) or is_compiled(module)):
        yield module
        for child in module.children():
            yield from _layers(child)


def beat_while_compiling(beat: Callable[[], object]) -> None:
    """Start a thread that reports `torch.compile` as progress, for up to an hour."""

    def watch() -> None:
        for _ in range(int(_LONGEST_COMPILATION / _QUICK_SECONDS)):
            time.sleep(_QUICK_SECONDS)
            if is_compiling():
                beat()

    threading.Thread(target=watch, daemon=True).start()
