"""Decide when the compiled random draws may replace torch's, and spot-check them against torch."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from speedtune.engines.draws import Draws
from speedtune.engines.kit import Kit
from speedtune.fastpath.checks import DRAWS
from speedtune.fastpath.scope import Scope
from speedtune.system.targets import all_stock
from speedtune.system.torch_internals import torch_is_plain

T = TypeVar("T")

_torch_is_stock = all_stock(
    *(f"torch:{name}" for name in ("rand", "randint", "randperm", "empty", "exp", "log", "tensor", "Tensor.uniform_"))
)
_MAIN_THREAD = threading.main_thread


def is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30  # type: ignore[arg-type]


def is_range(bounds: Any) -> bool:
    """Return whether `bounds` is an ordered pair of plain numbers, which `uniform_` accepts."""
    is_pair = type(bounds) in (tuple, list) and len(bounds) == 2
    return is_pair and is_number(bounds[0]) and is_number(bounds[1]) and bounds[0] <= bounds[1]


class CheckedDraws(Draws):
    """Draws that run both compiled and through torch, report any difference, and return torch's result."""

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
    """Return the compiled draws, or None if torch has to draw.

    They do not take the generator's lock, so they are used only on the main thread, never beside the training loop.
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
