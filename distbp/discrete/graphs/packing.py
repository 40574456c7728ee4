"""First-fit packing of scopes into groups of at most so many variables, for use inside kernels.

Scope s is the variables pool[starts[s]:stops[s]].
"""

import numpy as np

from partitioners._core.jit import kernel

# A group stops looking for members after this many misfits, which keeps a huge bucket linear.
_PATIENCE = 256


@kernel(allocates=False, internal=True)
def widest_first(
    members: np.ndarray, count: int, starts: np.ndarray, stops: np.ndarray, waiting: np.ndarray
) -> None:
    """Copy the scopes members[:count] to `waiting`, by falling size."""
    done, width = 0, 1 << 62
    while done < count:
        narrower = 0
        for k in range(count):
            size = stops[members[k]] - starts[members[k]]
            if size == width:
                waiting[done] = members[k]
                done += 1
            elif size < width:
                narrower = max(narrower, size)
        width = narrower


@kernel(allocates=False, internal=True)
def take_group(
    waiting: np.ndarray,
    first: int,
    count: int,
    starts: np.ndarray,
    stops: np.ndarray,
    pool: np.ndarray,
    base: int,
    mark: np.ndarray,
    limit: int,
) -> tuple[int, int]:
    """Group waiting[first] with the later scopes that fit, and move them up behind it.

    Their union is written, ascending, to pool[base:end], where `base` must differ from every `mark`; at most
    len(mark) entries are needed. Returns `end`, and where the scopes that still wait begin.
    """
    end, taken = base, first
    for k in range(first, count):
        scope, fresh = waiting[k], 0
        for j in range(starts[scope], stops[scope]):
            fresh += mark[pool[j]] != base
        if fresh and end > base and end - base + fresh > limit:
            if k - taken > _PATIENCE:
                break
            continue
        for j in range(starts[scope], stops[scope]):
            v = pool[j]
            if mark[v] != base:
                mark[v], at = base, end
                while at > base and pool[at - 1] > v:
                    pool[at] = pool[at - 1]
                    at -= 1
                pool[at] = v
                end += 1
        for j in range(k, taken, -1):
            waiting[j] = waiting[j - 1]
        waiting[taken] = scope
        taken += 1
    return end, taken
