"""Lists of neighbours, as METIS and R-INLA write them. Either gives a symmetric adjacency matrix."""

import re

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from distbp.errors import InputError
from distbp.formats.entries import check_shape
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, read_whole
from distbp.formats.numbers import Numbers, parse_numbers

_COMMENT_LINE = re.compile(r"[ \t]*[%#]")


def read_graph(path: PathLike) -> csr_array:
    text = read_whole(path)
    numbers = parse_numbers(text, path)
    if not len(numbers.values):
        raise InputError(f"{path} is empty")
    header = numbers.line(0) - 1
    # METIS opens with the numbers of nodes and edges, R-INLA with that of the nodes alone.
    return _metis(numbers, text, header) if 2 <= numbers.ends[header] <= 4 else _inla(numbers)


def _metis(numbers: Numbers, text: str, header: int) -> csr_array:
    size, edges, *options = numbers.whole(slice(numbers.ends[header]), "a count").tolist()
    check_shape(f"{numbers.path}, line {header + 1}", (size, size), len(numbers.values))
    code = f"{options[0] if options else 0:03}"
    if not re.fullmatch("[01]{3}", code):
        raise numbers.fault(0, f"METIS's format is up to three digits, each 0 or 1, not {code}")
    sized, weighted_nodes, weighted_edges = map(int, code)
    skipped = sized + weighted_nodes * max([1, *options[1:]])
    stride = 1 + weighted_edges
    # An empty line is a node without neighbours.
    lines = np.flatnonzero([not _COMMENT_LINE.match(line) for line in text.split("\n")])
    lines = lines[lines > header]
    counts = numbers.ends[lines] - numbers.ends[lines - 1]
    for k in size + np.flatnonzero(counts[size:])[:1]:
        cause = f"this would be node {k + 1} of {size}; an empty line counts as a node without neighbours"
        raise fault(numbers.path, lines[k] + 1, cause)
    lines, counts = lines[:size], counts[:size] - skipped
    for k in np.flatnonzero((counts < 0) | (counts % stride != 0))[:1]:
        cause = f"format {code} wants {skipped} numbers for the node, then {stride} for each neighbour"
        raise fault(numbers.path, lines[k] + 1, cause)
    rows, places = _places(numbers.ends[lines - 1] + skipped, counts // stride, stride)
    if len(places) != 2 * edges:
        cause = f"{edges:,} edges need {2 * edges:,} neighbours, but {len(places):,} are listed"
        raise numbers.fault(0, f"{cause}; each edge is listed at both its ends")
    weights = numbers.values[places + 1] if weighted_edges else np.ones(len(places))
    return _adjacency(numbers, size, 1, rows, places, weights)


def _inla(numbers: Numbers) -> csr_array:
    words = numbers.whole(slice(None), "a node or a count")
    size, at = int(words[0]), 1
    heads: list[int] = []
    while len(heads) < size and at + 1 < len(words):
        heads.append(at)
        at += 2 + words.item(at + 1)
    if len(heads) < size or at != len(words) or not size:
        raise numbers.fault(
            heads[-1] if heads else 0,
            f"expected {size:,} nodes, each with its number, its count of neighbours and those; up to here a "
            "count is wrong, or the file is cut short",
        )
    starts = np.array(heads)
    first = int(words[starts].min() > 0)
    nodes = words[starts] - first
    repeated = np.ones(size, bool)
    repeated[np.unique(nodes, return_index=True)[1]] = False
    for k in np.flatnonzero(repeated | (nodes >= size))[:1]:
        cause = f"node {nodes[k] + first} is out of place: each of {first} to {size - 1 + first} comes once"
        raise numbers.fault(starts[k], cause)
    lists, places = _places(starts + 2, words[starts + 1], 1)
    return _adjacency(numbers, size, first, nodes[lists], places, np.ones(len(places)))


def _places(
    starts: NDArray[np.int64], counts: NDArray[np.int64], stride: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the list that each neighbour is in, and where it stands among the numbers."""
    lists = np.repeat(np.arange(len(counts)), counts)
    return lists, starts[lists] + stride * (np.arange(len(lists)) - (np.cumsum(counts) - counts)[lists])


def _adjacency(
    numbers: Numbers,
    size: int,
    first: int,
    rows: NDArray[np.int64],
    places: NDArray[np.int64],
    weights: NDArray[np.float64],
) -> csr_array:
    columns = numbers.whole(places, "a neighbour") - first
    for k in np.flatnonzero((columns < 0) | (columns >= size))[:1]:
        cause = f"node {columns[k] + first} does not exist: they count from {first} to {size - 1 + first}"
        raise numbers.fault(places[k], cause)
    matrix = csr_array((weights, (rows, columns)), shape=(size, size))
    if matrix.nnz < len(rows):
        doubtful, cause = csr_array((np.ones(len(rows)), (rows, columns))) > 1, "twice"
    else:
        doubtful, cause = matrix != matrix.T, "which does not list it back alike"
    if doubtful.nnz:
        k = np.argmax(doubtful[rows, columns])
        raise numbers.fault(places[k], f"node {rows[k] + first} lists node {columns[k] + first}, {cause}")
    return matrix
