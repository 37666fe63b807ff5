"""Repeatable randomness for the user's own code, which draws from global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_adopted: list[Any] = []


def adopt(generators: list[Any]) -> None:
    """In a worker: seed these too. Its copies of the user's own generators would repeat in every worker and epoch."""
    _adopted[:] = generators


def adopting(generators: list[Any], items: Iterator[T]) -> Iterator[T]:
    """In the user's process: seed these too while each item is made, and leave them as they were."""
    while True:
        others, states = list(_adopted), list(map(_state_of, generators))
        adopt(generators)
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            adopt(others)
            for generator, state in zip(generators, states, strict=True):
                _restore(generator, state)
        yield item


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    elif state is not None:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = _bits(generator)
        bits.state = type(bits)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch for a while, and leave them as they were. Not for use from a second thread."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Each gets a number of its own: all three are Mersenne Twisters, and could otherwise draw in step.
    for_python, for_numpy, for_torch, *more = np.random.SeedSequence(seed).generate_state(3 + len(_adopted)).tolist()
    for generator, own in zip(_adopted, more, strict=True):
        _reseed(generator, own)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
