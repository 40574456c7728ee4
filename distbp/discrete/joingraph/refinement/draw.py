"""Draws one particle's next state, inside kernels."""

import math

import numpy as np

from partitioners._core.jit import kernel


@kernel(inline=True, allocates=False, internal=True)
def draw(scores: np.ndarray, count: int, p: int, uniform: float, weights: np.ndarray) -> int:
    """Return a state in proportion to exp(scores[:count, p]), and add the log of their sum to weights[p]."""
    peak, total = -np.inf, 0.0
    for s in range(count):
        peak = max(peak, scores[s, p])
    if peak == -np.inf or weights[p] == -np.inf:
        weights[p] = -np.inf
        return 0
    for s in range(count):
        total += 1.0 if scores[s, p] == peak else math.exp(scores[s, p] - peak)
        scores[s, p] = total
    weights[p] += peak + math.log(total)
    state, mark = 0, uniform * total
    for s in range(count - 1):
        state += scores[s, p] <= mark
    return state
