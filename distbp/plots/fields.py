"""Pictures of one value per node: a solution, variances, labels, blocks."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.plots.canvas import BLUE, GREY, Axes, Figure, panel

# More than a picture has pixels for.
_MOST_POINTS = 4000
_LONGEST_SIDE = 1500
_MOST_DRAWN_NODES = 400


def field(
    values: ArrayLike,
    shape: tuple[int, ...] | None = None,
    title: str = "solution",
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw a value per node: as an image on a grid of `shape`, its middle slice in 3-D, or else as a curve.

    Of several vectors, given as columns, the first is drawn.

    Examples
    --------
    >>> field(np.arange(12.0), (3, 4), "variance").axes[0].images[0].get_array().shape
    (3, 4)
    """
    array = np.asarray(values)
    if array.ndim == 2 and shape is not None and len(array) == math.prod(shape):
        array = array[:, 0]
    if shape is not None and sum(side > 1 for side in shape) > 1:
        figure, ax, image = _image(ax, title, _shaped(array, shape), cmap="viridis")
        figure.colorbar(image, ax=ax, shrink=0.85)
        return figure
    figure, ax = panel(ax, title)
    _curve(ax, array[:, 0] if array.ndim == 2 else array.ravel())
    return figure


def labelling(assignment: ArrayLike, *, ax: Axes | None = None) -> Figure:
    """Draw the labels of a grid as an image, or the states of any other model's variables as dots."""
    labels = np.asarray(assignment)
    if labels.ndim < 2:
        figure, ax = panel(ax, "most probable assignment")
        _dots(ax, labels, "variable", "state")
        return figure
    figure, ax, image = _image(ax, "labels", labels, cmap="viridis")
    bar = figure.colorbar(image, ax=ax, shrink=0.85)
    bar.set_ticks(np.unique(np.linspace(labels.min(), labels.max(), 8).round()))
    return figure


def partition(
    assignment: ArrayLike, matrix: Any = None, shape: tuple[int, ...] | None = None, *, ax: Axes | None = None
) -> Figure:
    """Draw the blocks: on a grid of `shape`, or on the graph of `matrix`, or else against the node numbers.

    A large graph is drawn as the pattern of its matrix with the nodes ordered by block, where the cut
    edges lie outside the diagonal squares.
    """
    blocks = np.asarray(getattr(assignment, "assignment", assignment))
    title = f"{blocks.max() + 1} block{'s' * bool(blocks.max())}"
    if shape is not None and sum(side > 1 for side in shape) > 1:
        return _image(ax, title, _shaped(blocks, shape), colours=_colours(blocks.max() + 1))[0]
    figure, ax = panel(ax, title)
    if matrix is None:
        _dots(ax, blocks, "node", "block")
        return figure
    from scipy.sparse import coo_array

    entries = coo_array(matrix)
    if entries.shape != (len(blocks),) * 2:
        raise InputError(f"there are {len(blocks)} block numbers for a matrix of shape {entries.shape}")
    rows, columns = entries.nonzero()
    (_small_graph if len(blocks) <= _MOST_DRAWN_NODES else _pattern)(ax, blocks, rows, columns)
    return figure


def _shaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.size != math.prod(shape):
        raise InputError(f"{array.size} values do not fill a grid of shape {shape}")
    return array.reshape(shape).squeeze()


def _image(
    ax: Axes | None, title: str, grid: np.ndarray, colours: Any = None, **style: Any
) -> tuple[Any, ...]:
    while grid.ndim > 2:
        title, grid = f"{title}, slice {len(grid) // 2} of {len(grid)}", grid[len(grid) // 2]
    figure, ax = panel(ax, title)
    height, width = grid.shape
    sample = grid[:: math.ceil(height / _LONGEST_SIDE), :: math.ceil(width / _LONGEST_SIDE)]
    image = ax.imshow(
        sample if colours is None else colours[sample],
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
        aspect="equal" if 0.1 < height / width < 10 else "auto",
        interpolation="nearest",
        **style,
    )
    return figure, ax, image


def _curve(ax: Axes, values: np.ndarray) -> None:
    ax.set_xlabel("node")
    if len(values) <= _MOST_POINTS:
        ax.plot(values, ".-" if len(values) < 100 else "-", color=BLUE, linewidth=0.8)
        return
    starts = np.linspace(0, len(values), _MOST_POINTS, endpoint=False).astype(np.int64)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    ax.fill_between(starts, low, high, color=BLUE, linewidth=0.8)


def _dots(ax: Axes, values: np.ndarray, across: str, up: str) -> None:
    nodes = np.arange(0, len(values), math.ceil(len(values) / (10 * _MOST_POINTS)))
    ax.plot(nodes, values[nodes], ".", color=BLUE, markersize=6 if len(nodes) < 300 else 2)
    ax.set(xlabel=across, ylabel=up)
    ax.locator_params(integer=True, min_n_ticks=1)


def _colours(count: int) -> np.ndarray:
    """Return colours that differ clearly between nearby numbers."""
    from matplotlib.colors import hsv_to_rgb

    k = np.arange(count)
    return hsv_to_rgb(
        np.column_stack([(0.58 + 0.381966 * k) % 1, 0.65 - 0.2 * (k // 5 % 2), 0.9 - 0.12 * (k % 3)])
    )


def _small_graph(ax: Axes, blocks: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    import networkx as nx
    from matplotlib.collections import LineCollection

    graph = nx.empty_graph(len(blocks))
    graph.add_edges_from((i, j) for i, j in zip(rows.tolist(), columns.tolist(), strict=True) if i != j)
    layout = nx.kamada_kawai_layout(graph) if nx.is_connected(graph) else nx.spring_layout(graph, seed=0)
    points, edges = np.array([layout[node] for node in graph]), np.array(graph.edges, int).reshape(-1, 2)
    cut = blocks[edges[:, 0]] != blocks[edges[:, 1]]
    for chosen, colour in ((~cut, "#cccccc"), (cut, "black")):
        ax.add_collection(
            LineCollection(list(points[edges[chosen]]), colors=colour, linewidths=0.7, zorder=1)
        )
    ax.scatter(
        points[:, 0],
        points[:, 1],
        c=_colours(blocks.max() + 1)[blocks],
        s=min(80, 6000 / len(blocks)),
        zorder=2,
    )
    ax.set_title(f"{ax.get_title('left')}; cut edges in black", loc="left", fontsize=11)
    ax.set_axis_off()


def _pattern(ax: Axes, blocks: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    n, side = len(blocks), 200
    pixel = np.empty(n, np.int64)
    pixel[np.argsort(blocks, kind="stable")] = np.arange(n) * side // n
    picture, inside = np.ones((side, side, 3)), blocks[rows] == blocks[columns]
    owner = np.full((side, side), -1)
    owner[pixel[rows[inside]], pixel[columns[inside]]] = blocks[rows[inside]]
    picture[owner >= 0] = _colours(blocks.max() + 1)[owner[owner >= 0]]
    picture[pixel[rows[~inside]], pixel[columns[~inside]]] = 0.0
    ax.imshow(picture, extent=(0, n, n, 0), interpolation="nearest")
    if blocks.max() < 32:
        ends = np.cumsum(np.bincount(blocks))
        ax.hlines(ends, 0, n, color=GREY, linewidth=0.4)
        ax.vlines(ends, 0, n, color=GREY, linewidth=0.4)
    ax.set_xlabel("nodes, ordered by block; cut edges in black")
