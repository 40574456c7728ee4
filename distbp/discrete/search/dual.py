"""Min-sum on tables of any size, which moves costs between them and leaves every energy as it was.

The sweeps are those of Kolmogorov, "A new look at reweighted message passing" (2015).
"""

import numpy as np
from numba import uint64 as u64

from distbp.discrete.search.costs import Network
from partitioners._core.jit import kernel

FORWARD, BACKWARD, BELIEFS = range(3)


@kernel(allocates=False)
def sweep(network: Network, way: int, beliefs: np.ndarray, pulled: np.ndarray) -> None:
    """Pass over the variables, or for `BELIEFS` change nothing and sum each state's least costs.

    `pulled` has room for a variable's states in each of its tables.
    """
    scope_ptr, _, strides, factor, table_ptr, tables, holder_ptr, holders = network
    count = len(holder_ptr) - 1
    for step in range(count):
        v = count - 1 - step if way == BACKWARD else step
        first, size = table_ptr[v], table_ptr[v + 1] - table_ptr[v]
        belief, behind, ahead = beliefs[first : first + size], 0, 0
        for s in range(size):
            belief[s] = tables[first + s]
        for h in range(holder_ptr[v], holder_ptr[v + 1]):
            k, least = holders[h], pulled[(h - holder_ptr[v]) * size :][:size]
            f = factor[k]
            earlier, later = k > scope_ptr[f], k + 1 < scope_ptr[f + 1]
            pulls = way == BELIEFS or (later if way == BACKWARD else earlier)
            behind += pulls
            ahead += earlier if way == BACKWARD else later
            for s in range(size):
                least[s] = np.inf if pulls else 0.0
            if pulls:
                _least(tables[table_ptr[f] : table_ptr[f + 1]], strides[k], least)
                for s in range(size):
                    belief[s] += least[s]
        if way == BELIEFS:
            continue
        share = 1 / max(behind, ahead, 1)
        for h in range(holder_ptr[v], holder_ptr[v + 1]):
            k, change = holders[h], pulled[(h - holder_ptr[v]) * size :][:size]
            f = factor[k]
            pushes = k > scope_ptr[f] if way == BACKWARD else k + 1 < scope_ptr[f + 1]
            for s in range(size):
                change[s] = share * pushes * belief[s] - change[s]
            _add(tables[table_ptr[f] : table_ptr[f + 1]], strides[k], change)
        for s in range(size):
            tables[first + s] = (1 - share * ahead) * belief[s]


@kernel(allocates=False, internal=True)
def _least(table: np.ndarray, stride: int, least: np.ndarray) -> None:
    for start in range(0, len(table), stride * len(least)):
        if stride == 1:
            for s in range(len(least)):
                least[s] = min(least[s], table[u64(start + s)])
            continue
        for s in range(len(least)):
            low = least[s]
            for j in range(stride):
                low = min(low, table[u64(start + s * stride + j)])
            least[s] = low


@kernel(allocates=False, internal=True)
def _add(table: np.ndarray, stride: int, change: np.ndarray) -> None:
    for start in range(0, len(table), stride * len(change)):
        if stride == 1:
            for s in range(len(change)):
                table[u64(start + s)] += change[s]
            continue
        for s in range(len(change)):
            amount = change[s]
            for j in range(stride):
                table[u64(start + s * stride + j)] += amount
