"""Signs of life from inside a model's step. A detector's step on a CPU can outlast `hang_timeout`, and is no hang."""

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
    """Every layer beats, forward and back, until a step is so quick that the hooks would show in its time."""

    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():  # where it would break the graph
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
    """Yield the layers that run as Python. A compiled one would be compiled again, while timed, when its hooks go."""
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
