"""The cheap moves of the search: choosing a region, annealing it, and keeping the patches that gained."""

import numpy as np
from numba import int64
from numba import uint64 as u64

from distbp.discrete.search.costs import Network
from partitioners._core.hashing import splitmix
from partitioners._core.jit import kernel

# Random numbers are read from a table of so many Gumbel variates, from a random place on.
NOISE = 1 << 13


@kernel(inline=True, allocates=False, internal=True)
def draw(seed: int, counter: int, count: int) -> int:
    """Return a random number below `count`."""
    return int64(((splitmix(seed, counter) >> u64(32)) * u64(count)) >> u64(32))


@kernel(inline=True, allocates=False, internal=True)
def place_of(network: Network, f: int, states: np.ndarray) -> int:
    """Return where the entry of table f for these states is."""
    at = network.table_ptr[u64(f)]
    for k in range(network.scope_ptr[u64(f)], network.scope_ptr[u64(f + 1)]):
        at += network.strides[u64(k)] * states[u64(network.scopes[u64(k)])]
    return at


@kernel(allocates=False)
def grow(network: Network, seed: int, size: int, region: np.ndarray, marked: np.ndarray) -> int:
    """Begin `region` with `size` variables, each a random neighbour of those before. Return the work."""
    scope_ptr, scopes, _, factor, _, _, holder_ptr, holders = network
    found = looks = 0
    for taken in range(size):
        if found == taken:
            v = draw(seed + 1, taken, len(marked))
            while marked[v]:
                v = (v + 1) % len(marked)
            region[found], marked[v], found = v, True, found + 1
        pick = taken + draw(seed, taken, found - taken)
        region[taken], region[pick] = region[pick], region[taken]
        for h in range(holder_ptr[region[taken]], holder_ptr[region[taken] + 1]):
            for k in range(scope_ptr[factor[holders[h]]], scope_ptr[factor[holders[h]] + 1]):
                looks += 1
                if not marked[scopes[k]]:
                    region[found], marked[scopes[k]], found = scopes[k], True, found + 1
    for k in range(found):
        marked[region[k]] = False
    return 3 * looks + 15 * size


@kernel(allocates=False)
def anneal(
    network: Network,
    states: np.ndarray,
    region: np.ndarray,
    temperatures: np.ndarray,
    noise: np.ndarray,
    seed: int,
    fields: np.ndarray,
    places: np.ndarray,
) -> int:
    """Make a Gibbs sweep over the region at each temperature, and return the work.

    `fields` ends as the cost of each of its states given all other variables.
    """
    scope_ptr, scopes, strides, factor, table_ptr, tables, holder_ptr, holders = network
    work = 0
    for v in region:
        first, size = table_ptr[v], table_ptr[v + 1] - table_ptr[v]
        for s in range(size):
            fields[first + s] = tables[first + s]
        for k in holders[holder_ptr[v] : holder_ptr[v + 1]]:
            places[factor[k]] = place_of(network, factor[k], states)
            at = places[factor[k]] - strides[k] * states[v]
            for s in range(size):
                fields[u64(first + s)] += tables[u64(at + s * strides[k])]
            work += 10 + size
    for sweep in range(len(temperatures)):
        temperature, turn = temperatures[sweep], draw(seed, sweep, NOISE)
        for v in region:
            first, stop = table_ptr[u64(v)], table_ptr[u64(v + 1)]
            least, chosen = np.inf, first
            for s in range(first, stop):
                cost = fields[u64(s)] - temperature * noise[u64((turn + s) & (NOISE - 1))]
                chosen = s if cost < least else chosen
                least = min(least, cost)
            step = chosen - first - states[u64(v)]
            work += 3 + stop - first
            if not step:
                continue
            states[u64(v)] += step
            work += 15
            for h in range(holder_ptr[u64(v)], holder_ptr[u64(v + 1)]):
                k = holders[u64(h)]
                f, shift = factor[u64(k)], step * strides[u64(k)]
                for j in range(scope_ptr[u64(f)], scope_ptr[u64(f + 1)]):
                    if j != k:
                        w, stride = scopes[u64(j)], strides[u64(j)]
                        at = places[u64(f)] - stride * states[u64(w)]
                        for s in range(table_ptr[u64(w)], table_ptr[u64(w + 1)]):
                            fields[u64(s)] += tables[u64(at + shift)] - tables[u64(at)]
                            at += stride
                        work += 5 + table_ptr[u64(w + 1)] - table_ptr[u64(w)]
                places[u64(f)] += shift
    return work


@kernel(allocates=False)
def fuse(
    network: Network,
    states: np.ndarray,
    trial: np.ndarray,
    region: np.ndarray,
    tie: float,
    patch: np.ndarray,
    marked: np.ndarray,
) -> tuple[float, int]:
    """Make both assignments the better of the two on each connected patch where they differ.

    They differ only within the region. A trial that is worse by at most `tie` wins. Returns the change of
    the energy of `states`, and the work.
    """
    scope_ptr, scopes, _, factor, table_ptr, tables, holder_ptr, holders = network
    total, work = 0.0, len(region)
    for root in region:
        if states[root] == trial[root]:
            continue
        patch[0], marked[root], found, done, change = root, True, 1, 0, 0.0
        while done < found:
            v = patch[done]
            done += 1
            change += tables[table_ptr[v] + trial[v]] - tables[table_ptr[v] + states[v]]
            for k in holders[holder_ptr[v] : holder_ptr[v + 1]]:
                # The first variable that differs counts the table.
                f, counts = factor[k], True
                for j in range(scope_ptr[f], scope_ptr[f + 1]):
                    w = scopes[j]
                    counts &= j >= k or states[w] == trial[w]
                    if states[w] != trial[w] and not marked[w]:
                        patch[found], marked[w], found = w, True, found + 1
                if counts:
                    change += tables[place_of(network, f, trial)] - tables[place_of(network, f, states)]
                work += 15
        for v in patch[:found]:
            states[v] = trial[v] = trial[v] if change <= tie else states[v]
            marked[v] = False
        total += change if change <= tie else 0.0
    return total, work
