"""A binary min-heap of the items 0..n-1 whose keys can change, for use inside kernels.

`heap[:size]` lists the items, `place[item]` is an item's position there and `key[item]` its key.
"""

import numpy as np

from partitioners._core.jit import kernel


@kernel(allocates=False, internal=True)
def sift(heap: np.ndarray, place: np.ndarray, key: np.ndarray, size: int, item: int) -> None:
    """Restore the heap after the key of `item` changed, in either direction."""
    at, value = place[item], key[item]
    while at > 0 and key[heap[(at - 1) >> 1]] > value:
        heap[at] = heap[(at - 1) >> 1]
        place[heap[at]] = at
        at = (at - 1) >> 1
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and key[heap[child + 1]] < key[heap[child]]:
            child += 1
        if key[heap[child]] >= value:
            break
        heap[at] = heap[child]
        place[heap[at]] = at
        at = child
    heap[at] = item
    place[item] = at
