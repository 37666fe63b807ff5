"""Take the numbers that torch's calls would take from its default generator, without making a tensor for each."""

import ctypes
import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from speedtune.fastpath.checks import DRAWS
from speedtune.fastpath.kit import Kit
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.targets import all_stock

T = TypeVar("T")

_torch_is_stock = all_stock(
    *(f"torch:{name}" for name in ("rand", "randint", "randperm", "empty", "exp", "log", "tensor", "Tensor.uniform_"))
)
_MAIN_THREAD = threading.main_thread


def torch_is_plain() -> bool:
    """Return whether new tensors are float32 on the CPU, with no mode or tracer watching the calls."""
    return (
        torch.get_default_dtype() is torch.float32
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and torch._C._get_default_device() == "cpu"
    )


@lru_cache(256)
def as_float32(number: float) -> float:
    """Return a Python number as torch sees it beside a float32 tensor."""
    return float(np.float32(number))


def is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30  # type: ignore[arg-type]


def is_range(bounds: Any) -> bool:
    """Return whether `uniform_` takes these bounds."""
    is_pair = type(bounds) in (tuple, list) and len(bounds) == 2
    return is_pair and is_number(bounds[0]) and is_number(bounds[1]) and bounds[0] <= bounds[1]


class Draws:
    """Each method leaves the generator where the call of torch's that it names would."""

    def __init__(self, kit: Kit) -> None:
        self._word, self._uniform = kit.kernels.word, kit.kernels.uniform
        self._state = torch.default_generator._cdata + kit.facts.twister_offset  # type: ignore[attr-defined]
        self._variant = kit.facts.uniform_variant

    def holds_the_seed(self) -> bool:
        return ctypes.c_uint64.from_address(self._state).value == torch.default_generator.initial_seed()

    def rand(self) -> float:
        """Draw as `torch.rand(1)` does."""
        return (self._word(self._state) & 0xFFFFFF) / 0x1000000

    def below(self, count: int) -> int:
        """Draw as `torch.randint(count, (1,))` does, for a count below 2 ** 24."""
        return self._word(self._state) % count

    def uniform(self, low: float, high: float) -> float:
        """Draw as `torch.empty(1).uniform_(low, high)` does."""
        return self._uniform(self._state, low, high, self._variant)

    def order(self, count: int) -> list[int]:
        """Draw as `torch.randperm(count)` does."""
        items = list(range(count))
        for at in range(count - 1):
            other = at + self._word(self._state) % (count - at)
            items[at], items[other] = items[other], items[at]
        return items

    def sides(self, area: float, scale: Any, log_ratio: Any) -> tuple[int, int]:
        """Draw a share of `area` and an aspect ratio. Return the side that the ratio lengthens, and then the other."""
        area, exponent = area * self.uniform(scale[0], scale[1]), self.uniform(log_ratio[0], log_ratio[1])
        ratio = math.exp(exponent)
        one, other = math.sqrt(area * ratio), math.sqrt(area / ratio)
        # The last bits of torch's `exp` are its own, and matter only next to a half.
        if abs(one % 1 - 0.5) < 1e-6 * one or abs(other % 1 - 0.5) < 1e-6 * other:
            ratio = torch.exp(torch.tensor([exponent])).item()
            one, other = math.sqrt(area * ratio), math.sqrt(area / ratio)
        return round(one), round(other)


class CheckedDraws(Draws):
    """Make each draw both ways, and give torch's."""

    def __init__(self, kit: Kit, scope: Scope) -> None:
        super().__init__(kit)
        self._scope = scope

    def rand(self) -> float:
        return self._both(super().rand, lambda: torch.rand(1).item())

    def below(self, count: int) -> int:
        return self._both(lambda: Draws.below(self, count), lambda: int(torch.randint(count, (1,))))

    def uniform(self, low: float, high: float) -> float:
        return self._both(lambda: Draws.uniform(self, low, high), lambda: torch.empty(1).uniform_(low, high).item())

    def order(self, count: int) -> list[int]:
        return self._both(lambda: Draws.order(self, count), lambda: torch.randperm(count).tolist())

    def _both(self, ours: Callable[[], T], theirs: Callable[[], T]) -> T:
        generator = torch.default_generator
        with self._scope.checks.checking(DRAWS):
            before = generator.get_state()
            drawn, after = ours(), generator.get_state()
            generator.set_state(before)
            result = theirs()
            if result != drawn or not torch.equal(after, generator.get_state()):
                self._scope.differs("draws")
        return result


_draws: dict[int, tuple[Kit, Draws | None]] = {}


def draws_of(scope: Scope) -> Draws | None:
    """Return the compiled draws, or None where torch has to make them.

    They do not take the generator's lock, so they are not used on a thread that runs beside the training loop.
    """
    kit = scope.kit
    if kit is None or "draws" in scope.off or threading.get_ident() != _MAIN_THREAD().ident:
        return None
    if not (torch_is_plain() and _torch_is_stock()):
        return None
    if (known := _draws.get(id(kit))) is None:
        draws = Draws(kit)
        known = _draws[id(kit)] = kit, draws if draws.holds_the_seed() else None
    return CheckedDraws(kit, scope) if known[1] and scope.checks.is_due(DRAWS) else known[1]
