"""Improves an elimination order by simulated annealing of its contraction tree.

The tree multiplies tables two at a time, and sums a variable out once no other table has it. A move rotates
two products, which changes the size of no other. See Kalachev, Panteleev and Yung, "Multi-tensor contraction
for XEB verification of quantum circuits" (2021).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64
from numba import uint64 as u64

from partitioners._core.hashing import splitmix
from partitioners._core.interruption import haltable
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, select

# A move is judged by the bits that it adds to the size of its two products. This is the last 1 / temperature.
_COLD = 15.0
# In steps of a few nanoseconds: a move, apart from its words; and the interpreter's share for each table.
_MOVE_STEPS, _TABLE_STEPS = 4, 1500
_MOST_WORDS = 1e6
_LONG_STEPS = 2e7


class Annealer:
    """Anneals orders of the variables of the tables `scopes[ptr[t]:ptr[t + 1]]`.

    A set of variables is a row of bits. Those of one word have about the same log2 of their number of states,
    `bits`, so that a table's size follows from counting the bits of each word.

    Examples
    --------
    >>> star = Annealer(np.arange(0, 7, 2), np.array([0, 1, 0, 2, 0, 3]), np.ones(4))
    >>> int(star.run(np.arange(4), 10)[-1])
    0
    """

    def __init__(self, ptr: np.ndarray, scopes: np.ndarray, bits: np.ndarray) -> None:
        self._ptr, self._scopes = select(ptr, scopes, np.flatnonzero(lengths(ptr) > 1))
        eighths, kind, counts = np.unique(np.rint(8 * bits), return_inverse=True, return_counts=True)
        words = -(-counts // 64)
        self._eighths = eighths.astype(np.int64).repeat(words)
        self._bit = np.argsort(np.argsort(kind, kind="stable"))
        self._bit += (64 * pointers(words) - pointers(counts))[kind]
        self._tables = max(len(self._ptr) - 1, 1)
        self._move_steps = _MOVE_STEPS + len(self._eighths) // 4

    def steps(self, sweeps: int) -> int:
        """Return the work of a run, in steps of a few nanoseconds."""
        return self._tables * (_TABLE_STEPS + sweeps * self._move_steps)

    def sweeps(self, steps: float) -> int:
        """Return the sweeps that fit in so many steps, or 0 if the tree would take too much memory."""
        fits = self._tables * len(self._eighths) <= _MOST_WORDS
        return max(0, int((min(steps, 1e18) / self._tables - _TABLE_STEPS) / self._move_steps)) * fits

    def run(
        self,
        order: np.ndarray,
        sweeps: int,
        seed: int = 0,
        start: float = 1.0,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> np.ndarray:
        """Return the order of the best tree met in so many `sweeps`, from 1 / temperature `start`."""
        if len(self._ptr) < 4:
            return order
        children, sets = self._tree(order)
        best, costs = children.copy(), np.empty(len(children))
        arguments = children, sets, self._eighths, sweeps, start, seed % 2**63, costs, best
        haltable(_anneal, *arguments, long=self.steps(sweeps) > _LONG_STEPS, until=out_of_time)
        return self._order(best)

    def _tree(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two children of each product of bucket elimination, and the variables of every node.

        The tables are the first nodes, and the root is the last.
        """
        rank, count, bit = np.argsort(order), len(self._ptr) - 1, self._bit.tolist()
        sets, children = [0] * count, []
        holders: list[set[int]] = [set() for _ in order]
        for table, v in zip(owners(self._ptr).tolist(), self._scopes.tolist(), strict=True):
            sets[table] |= 1 << bit[v]
            holders[rank[v]].add(table)
        top = list(range(count))

        def root(node: int) -> int:
            while top[node] != node:
                top[node] = top[top[node]]
                node = top[node]
            return node

        for tables in [*holders, range(count)]:
            nodes = sorted({*map(root, tables)})
            for other in nodes[1:]:
                children.append((root(nodes[0]), other))
                top[root(nodes[0])] = top[other] = len(top)
                top.append(len(top))
                sets.append(sets[children[-1][0]] | sets[other])
        outside = [0] * len(sets)
        for node, (a, b) in reversed([*enumerate(children, count)]):
            outside[a], outside[b] = outside[node] | sets[b], outside[node] | sets[a]
        # A table keeps the variables that it alone has, since its product reads all of it.
        outside[:count] = sets[:count]
        size = 8 * len(self._eighths)
        rows = bytearray().join((a & b).to_bytes(size, "little") for a, b in zip(sets, outside, strict=True))
        return np.array(children), np.frombuffer(rows, np.uint64).reshape(len(sets), -1)

    def _order(self, children: np.ndarray) -> np.ndarray:
        """Return the variables by the place, in post-order, of the lowest product above all their tables."""
        count, pairs = len(children) + 1, children.tolist()
        tables, depths, stack = [], [], [(2 * count - 2, 0, 0)]
        while stack:
            node, depth, parting = stack.pop()
            if node < count:
                tables.append(node)
                depths.append(parting)
            else:
                first, second = pairs[node - count]
                stack += (second, depth + 1, depth), (first, depth + 1, parting)
        # `depths` holds that of the product at which each table parts from the one before it.
        place = np.argsort(tables)[owners(self._ptr)]
        low, high = np.full(len(self._bit), count), np.full(len(self._bit), -1)
        np.minimum.at(low, self._scopes, place)
        np.maximum.at(high, self._scopes, place)
        partings = np.array([*depths, -1])
        keys = np.full((2, len(low)), -1)
        for v in np.flatnonzero(low < high):
            depth = partings[low[v] + 1 : high[v] + 1].min()
            keys[:, v] = -depth, high[v] + np.argmax(partings[high[v] + 1 :] < depth)
        return np.lexsort(keys)


@kernel(inline=True, allocates=False, internal=True)
def _ones(word: Any) -> int:
    # The compiler turns this into one instruction.
    word -= (word >> u64(1)) & u64(0x5555555555555555)
    word = (word & u64(0x3333333333333333)) + ((word >> u64(2)) & u64(0x3333333333333333))
    word = (word + (word >> u64(4))) & u64(0x0F0F0F0F0F0F0F0F)
    return int64((word * u64(0x0101010101010101)) >> u64(56))


@kernel(allocates=False)
def _anneal(
    halt: np.ndarray,
    children: np.ndarray,
    sets: np.ndarray,
    eighths: np.ndarray,
    sweeps: int,
    start: float,
    seed: int,
    costs: np.ndarray,
    best: np.ndarray,
) -> None:
    # A move turns the product p = (a b) c into (a c) b. Product p is node p + tables.
    tables, words, least = len(children) + 1, u64(len(eighths)), np.inf
    for p in range(len(children)):
        size = 0
        for w in range(words):
            size += eighths[w] * _ones(sets[children[p, 0], w] | sets[children[p, 1], w])
        costs[p] = math.exp2(size / 8)
    for sweep in range(sweeps):
        if halt[0]:
            return
        temperature, total = 1 / (start + (_COLD - start) * (sweep / sweeps) ** 2), 0.0
        for p in range(len(children)):
            draw = splitmix(seed, sweep * tables + p)
            side, pick = int64(draw & u64(1)), int64((draw >> u64(1)) & u64(1))
            side = side if children[p, side] >= tables else 1 - side
            q = children[p, side] - tables
            if q < 0:
                continue
            a, b, c = u64(children[q, pick]), u64(children[q, 1 - pick]), u64(children[p, 1 - side])
            top, lower, upper = u64(p + tables), 0, 0
            for w in range(words):
                both = sets[a, w] | sets[c, w]
                lower += eighths[w] * _ones(both)
                upper += eighths[w] * _ones(sets[b, w] | (both & sets[top, w]))
            first, second = math.exp2(lower / 8), math.exp2(upper / 8)
            growth = (first + second) / (costs[p] + costs[q])
            chance = (int64(draw >> u64(11)) + 1) * 2.0**-53
            if growth <= 1 or math.log2(growth) < -temperature * math.log(chance):
                for w in range(words):
                    sets[u64(q + tables), w] = (sets[a, w] | sets[c, w]) & (sets[b, w] | sets[top, w])
                children[q, 1 - pick], children[p, 1 - side] = c, b
                costs[q], costs[p] = first, second
        for p in range(len(children)):
            total += costs[p]
        if total < least:
            least = total
            for p in range(len(children)):
                best[p, 0], best[p, 1] = children[p, 0], children[p, 1]
