"""Group positions by their keys, which are integers from 0 to below a count."""

import numpy as np

from partitioners._core.jit import kernel
from partitioners._core.segments import read_only, unsigned


def group_by(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `starts` and `places`, as uint32: key k stands at `places[starts[k]:starts[k + 1]]`, ascending.

    Examples
    --------
    >>> [part.tolist() for part in group_by(np.array([2, 0, 2]), 3)]
    [[0, 1, 1, 3], [1, 0, 2]]
    """
    starts = np.zeros(count + 2, np.uint32)
    places = np.empty(len(keys), np.uint32)
    _counting_sort(read_only(unsigned(keys)), starts, places)
    return starts[:-1], places


def groups(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the ascending places of each key, as int32."""
    starts, places = group_by(keys, count)
    return np.split(places.view(np.int32), starts[1:])[:-1]


def sum_by(keys: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the sum of the values of each key, as `bincount` does after a slow copy of the keys."""
    sums = np.zeros(count)
    _add_up(read_only(unsigned(keys)), read_only(values), sums)
    return sums


@kernel(allocates=False)
def _counting_sort(keys: np.ndarray, starts: np.ndarray, places: np.ndarray) -> None:
    # Counted two slots on, so that starts[k + 1] runs from the beginning of group k to its end.
    for i in range(len(keys)):
        starts[keys[i] + np.uint64(2)] += 1
    for k in range(2, len(starts)):
        starts[k] += starts[k - 1]
    for i in range(len(keys)):
        slot = keys[i] + np.uint64(1)
        places[starts[slot]] = i
        starts[slot] += 1


@kernel(allocates=False)
def _add_up(keys: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(keys)):
        sums[keys[i]] += values[i]
