"""Whether some code has drawn a random number."""

import ctypes
import gc
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from speedtune.system.patches import Hook, Hooks

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
_STATE_GETTERS = ("random:getstate", "numpy.random:get_state", "torch:get_rng_state", "torch.random:get_rng_state")
"""Code that takes a state may draw and then put it back, so that counts as a draw."""
_MT19937_BYTES = 4 * (624 + 1)
"""Its key and its position."""


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else getattr(generator, "bit_generator", generator).state
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in _parts(state)]


class _LegacyState:
    """NumPy takes 40 µs to give a `RandomState`'s state. Unless that holds a spare normal, any draw moves its bits."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._bits, self._known = generator, b"", object()

    def __call__(self) -> object:
        if type(source := self._generator._bit_generator) is not np.random.MT19937:
            return _state(self._generator)
        if (bits := ctypes.string_at(source.ctypes.state_address, _MT19937_BYTES)) != self._bits:
            *_, has_a_spare, spare = self._generator.get_state()
            self._bits, self._known = b"" if has_a_spare else bits, (bits, has_a_spare, spare)
        return self._known


def _setter(generator: Any) -> Callable[[], object]:
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return partial(setattr, bits, "state", bits.state)


def all_generators() -> list[Any]:
    """Those of this process, wherever they are held, as far as the garbage collector knows them."""
    return [each for each in gc.get_objects() if issubclass(type(each), GENERATORS)]


def _global_ones() -> list[Any]:
    return [random._inst, np.random.mtrand._rand, torch.default_generator]


def is_global(generator: Any) -> bool:
    return any(generator is each for each in _global_ones())


def _parts(state: Any) -> list[Any]:
    return [part for each in state.values() for part in _parts(each)] if isinstance(state, dict) else [state]


class Draws:
    """Watches the global generators, those that it is given, and the making of one without a seed."""

    def __init__(self, generators: Sequence[Any] = ()) -> None:
        self.watch(generators)
        self._unseen = 0
        self.entropy: random.Random | None = None
        """If set, it stands in for the system's randomness, so that two runs can be compared."""

    def watch(self, generators: Sequence[Any]) -> None:
        self._generators = list({id(each): each for each in (*_global_ones(), *generators)}.values())
        self._states = [
            _LegacyState(each) if type(each) is np.random.RandomState else partial(_state, each)
            for each in self._generators
        ]

    def state(self) -> object:
        return self._unseen, [state() for state in self._states]

    def snapshot(self) -> Callable[[], None]:
        """A function that puts all generators back to where they are now."""
        setters = [_setter(generator) for generator in self._generators if type(generator) is not random.SystemRandom]

        def restore() -> None:
            for setter in setters:
                setter()

        return restore

    def hooks(self) -> Hooks:
        # NumPy and `secrets` take their entropy through the first, and `uuid` through the second.
        hooks: dict[str, Hook] = {"random:_urandom": self._urandom, "os:urandom": self._urandom}
        return {**hooks, "random:Random.seed": self._seed, **dict.fromkeys(_STATE_GETTERS, self._get_state)}

    def _get_state(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._unseen += 1
        return original(*arguments, **keywords)

    def _urandom(self, original: Callable[[int], bytes], size: int) -> bytes:
        self._unseen += 1
        return self.entropy.randbytes(size) if self.entropy else original(size)

    def _seed(self, original: Callable[..., None], generator: Any, a: Any = None, version: int = 2) -> None:
        self._unseen += a is None
        original(generator, self.entropy.getrandbits(64) if self.entropy and a is None else a, version)
