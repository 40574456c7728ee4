"""Hashes of 64-bit words, for use inside kernels. Seeded problems and checkpoints depend on their bits.

Both are the finaliser of SplitMix64 (Steele, Lea and Flood, "Fast splittable pseudorandom number
generators", 2014), with different shifts.
"""

from typing import Any

from numpy import uint64

from partitioners._core.jit import kernel

FIRST, SECOND = uint64(0xBF58476D1CE4E5B9), uint64(0x94D049BB133111EB)
_GAMMA = uint64(0x9E3779B97F4A7C15)


@kernel(inline=True, allocates=False, internal=True)
def _finalise(word: Any, a: int, b: int, c: int) -> Any:
    word = (word ^ (word >> uint64(a))) * FIRST
    word = (word ^ (word >> uint64(b))) * SECOND
    return word ^ (word >> uint64(c))


@kernel(inline=True, allocates=False, internal=True)
def splitmix(seed: Any, counter: Any) -> Any:
    """Return output number `counter` of SplitMix64 started at `seed`."""
    return _finalise(uint64(seed) + uint64(counter) * _GAMMA, 30, 27, 31)


@kernel(inline=True, allocates=False, internal=True)
def mixed(word: Any) -> Any:
    """Return a hash of a uint64."""
    return _finalise(word, 32, 32, 32)
