"""Pictures of discrete inference."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from distbp.discrete.model.network import Key
from distbp.errors import InputError
from distbp.plots.canvas import BLUE, GREY, VERBATIM, Axes, Figure, label, new_figure, panel

MOST_VARIABLES = 40
MOST_CLUSTERS = 60

_SHADES = ("#9ecae9", "#fdc692", "#b5dfa8", "#d7c4e6", "#f4a9a8", "#e3e3a1", "#c7c7c7")


def marginals(result: Any, variables: Sequence[Key] | None = None, *, ax: Axes | None = None) -> Figure:
    """Draw each variable's distribution in a result of `distbp.marginals` as a bar divided among its states.

    Without `variables`, the first 40 of the model are drawn.
    """
    model, title = result.model, "marginals" if result.exact else "approximate marginals"
    if result.probabilities.ndim > 1:
        raise InputError("the marginals of a table of cases cannot be drawn; ask for one case")
    chosen = result.variables[:MOST_VARIABLES] if variables is None else [*map(model.index, variables)]
    if variables is None and len(chosen) < len(result):
        title += f", the first {len(chosen)} of {len(result):,} variables"
    figure, ax = panel(ax or new_figure(6.4, 1.2 + 0.24 * len(chosen)).add_subplot(), title)
    size = min(9.0, 0.8 * 72 * (figure.get_figheight() - 1.0) / max(len(chosen), 1))
    for row, v in enumerate(chosen):
        _bar(ax, row, result[v], model.state_names(v), size)
    ax.set_yticks(range(len(chosen)), [label(model.name(v)) for v in chosen], fontsize=size, **VERBATIM)
    ax.set(xlim=(0, 1), ylim=(len(chosen) - 0.5, -0.5), xlabel="probability")
    ax.tick_params(axis="y", length=0)
    return figure


def join_graph(graph: Any, *, ax: Axes | None = None) -> Figure:
    """Draw a join-graph of up to 60 clusters, with each cluster's variables and each edge's label."""
    import networkx as nx

    graph = graph.to_networkx() if hasattr(graph, "to_networkx") else graph
    if len(graph) > MOST_CLUSTERS:
        raise InputError(
            f"a join-graph of {len(graph)} clusters is too large to draw; the limit is {MOST_CLUSTERS}"
        )
    side = 3 + 1.3 * len(graph) ** 0.5
    figure, ax = panel(ax or new_figure(1.3 * side, side).add_subplot(), f"join-graph, {len(graph)} clusters")
    layout = nx.kamada_kawai_layout(graph, weight=None) if len(graph) and nx.is_connected(graph) else None
    layout = layout or nx.spring_layout(graph, weight=None, k=0.8, seed=0)
    centred: dict[str, Any] = {"ha": "center", "va": "center", **VERBATIM}
    for u, v, names in graph.edges(data="label"):
        ax.plot(*np.transpose([layout[u], layout[v]]), color=GREY, linewidth=1, zorder=1)
        box = {"boxstyle": "square,pad=0.1", "facecolor": "white", "edgecolor": "none"}
        x, y = (layout[u] + layout[v]) / 2
        ax.text(x, y, _listed(names), fontsize=7, color="#555555", bbox=box, **centred)
    for cluster, names in graph.nodes(data="variables"):
        box = {"boxstyle": "round,pad=0.4", "facecolor": "#e6f0fa", "edgecolor": BLUE}
        x, y = layout[cluster]
        ax.text(x, y, _listed(names), fontsize=8, bbox=box, zorder=4, **centred)
        ax.update_datalim([layout[cluster]])
    ax.margins(0.07)
    ax.set_axis_off()
    return figure


def _bar(ax: Axes, row: int, shares: np.ndarray, states: Sequence[str], size: float) -> None:
    lefts, visible = np.cumsum(shares) - shares, np.flatnonzero(shares > 1e-3).tolist()
    spans = np.column_stack([lefts, shares])[visible].tolist()
    shades = [_SHADES[s % len(_SHADES)] for s in visible]
    ax.broken_barh(spans, (row - 0.45, 0.9), facecolors=shades, edgecolor="white", linewidth=0.5)
    for s in visible:
        room = int(shares[s] * 430 / size)
        name, share = label(states[s]), f"{shares[s]:.2f}"
        fitting = [text for text in (f"{name}: {share}", name) if len(text) <= room]
        if fitting or room >= 5:
            text = fitting[0] if fitting else label(name, room)
            ax.text(
                lefts[s] + shares[s] / 2,
                row,
                text,
                fontsize=size,
                ha="center",
                va="center_baseline",
                **VERBATIM,
            )


def _listed(names: Any) -> str:
    return textwrap.fill(", ".join(label(name, 14) for name in names or ()), 16, break_long_words=False)
