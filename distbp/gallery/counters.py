"""Counter-based randomness: draw i of a stream depends on the seed, the stream and i alone."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partitioners._core.hashing import splitmix
from partitioners._core.jit import kernel


class Stream(IntEnum):
    RHS = 0
    OBSERVED = 1
    ANCHOR = 2
    PATCHES = 3
    JITTER = 4
    HUBS = 5
    SPOKES = 6
    NUMBERING = 7


def uniform(seed: int, stream: Stream, start: int, stop: int) -> NDArray[np.float64]:
    """Return draws `start` to `stop` of a stream, uniform on (0, 1)."""
    draws = np.empty(stop - start)
    _fill_uniform(_key(seed, stream), start, draws)
    return draws


def normal(seed: int, stream: Stream, start: int, stop: int) -> NDArray[np.float64]:
    """Return draws `start` to `stop` of a stream, standard normal."""
    draws = np.empty(stop - start)
    _fill_normal(_key(seed, stream), start, draws)
    return draws


def permute(seed: int, n: int, values: NDArray[np.int32], *, inverse: bool = False) -> None:
    """Apply a seeded permutation of 0..n-1, or its inverse, to `values` in place, without storing it."""
    half_bits = max(1, ((n - 1).bit_length() + 1) // 2)
    _feistel(_key(seed, Stream.NUMBERING), n, half_bits, inverse, values)


def _key(seed: int, stream: Stream) -> int:
    return int(np.random.SeedSequence([seed, int(stream)]).generate_state(1, np.uint64)[0] >> np.uint64(1))


@kernel(inline=True, allocates=False, internal=True)
def _bits(key: int, counter: Any) -> Any:
    return np.int64(splitmix(key, counter) >> np.uint64(12))


@kernel(fastmath=False)
def _fill_uniform(key: int, start: int, draws: NDArray[np.float64]) -> None:
    for i in range(len(draws)):
        draws[i] = (_bits(key, start + i) + 0.5) * 2.0**-52


@kernel(fastmath=False)
def _fill_normal(key: int, start: int, draws: NDArray[np.float64]) -> None:
    # Marsaglia's polar method on pairs: (u, v) sqrt(-2 ln s / s) with s = u^2 + v^2 < 1.
    for pair in range(start // 2, (start + len(draws) + 1) // 2):
        counter = pair << 8
        u, v, s = 0.0, 0.0, 1.0
        while s >= 1.0:
            u = (_bits(key, counter) + 0.5) * 2.0**-51 - 1.0
            v = (_bits(key, counter + 1) + 0.5) * 2.0**-51 - 1.0
            s = u * u + v * v
            counter += 2
        scale = np.sqrt(-2.0 * np.log(s) / s)
        at = 2 * pair - start
        if at >= 0:
            draws[at] = u * scale
        if at + 1 < len(draws):
            draws[at + 1] = v * scale


@kernel
def _feistel(key: int, n: int, half_bits: int, inverse: bool, values: NDArray[np.int32]) -> None:
    # Four rounds of (l, r) -> (r, l xor F(r)) permute 0..4^half_bits-1; repeating them until the value is
    # below n restricts that to 0..n-1. After a final swap, the inverse reverses the rounds.
    mask = (1 << half_bits) - 1
    for i in range(len(values)):
        value = np.int64(values[i])
        while True:
            left, right = value >> half_bits, value & mask
            for step in range(4):
                left, right = right, left ^ (_bits(key, 4 * right + (3 - step if inverse else step)) & mask)
            value = (right << half_bits) | left
            if value < n:
                break
        values[i] = value
