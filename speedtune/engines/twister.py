"""Draw from a torch CPU generator by updating its Mersenne Twister state in place."""

import numpy as np

from speedtune.engines.memory import fused, i32, inlined, put_i32, u32
from speedtune.engines.opcodes import FUSES, WRAPS

_LEFT, _NEXT, _WORDS = 8, 16, 20
"""These are the offsets in `at::mt19937_data_pod`, which starts with the seed."""
_LENGTH, _SHIFT = 624, 397


@inlined
def _twist(words: int) -> None:
    for at in range(_LENGTH):
        mixed = u32(words + 4 * at) & 0x80000000 | u32(words + 4 * ((at + 1) % _LENGTH)) & 0x7FFFFFFF
        put_i32(words + 4 * at, u32(words + 4 * ((at + _SHIFT) % _LENGTH)) ^ mixed >> 1 ^ (mixed & 1) * 0x9908B0DF)


@inlined
def word(state: int) -> int:
    """Return the generator's next 32 bits."""
    left, position = i32(state + _LEFT) - 1, u32(state + _NEXT)
    if left <= 0 or position >= _LENGTH:
        _twist(state + _WORDS)
        left, position = _LENGTH, 0
    put_i32(state + _LEFT, left)
    put_i32(state + _NEXT, position + 1)
    bits = u32(state + _WORDS + 4 * position)
    bits ^= bits >> 11
    bits ^= bits << 7 & 0x9D2C5680
    bits ^= bits << 15 & 0xEFC60000
    return bits ^ bits >> 18


@inlined
def uniform(state: int, low: float, high: float, variant: int) -> float:
    """Return the value that `torch.empty(1).uniform_(low, high)` would draw."""
    share = np.float32(word(state) & 0xFFFFFF) * np.float32(2.0**-24)
    start, span = np.float32(low), np.float32(high) - np.float32(low)
    value = fused(share, span, start) if variant & FUSES else share * span + start
    return float(np.float64(start if variant & WRAPS and value == np.float32(high) else value))
