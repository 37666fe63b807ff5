"""Signs of life from inside a model's step. A detector's step on a CPU can outlast `hang_timeout`, and is no hang."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

_QUICK_SECONDS = 0.5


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
    """Those that run as Python. A compiled one would be compiled again, in the timed window, when its hooks go."""
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        return
    if not hasattr(module._compiled_call_impl or module.forward, "_torchdynamo_orig_callable"):
        yield module
        for child in module.children():
            yield from _layers(child)
