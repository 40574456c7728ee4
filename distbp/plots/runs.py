"""Pictures of how a run went."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distbp.plots.canvas import BLUE, ORANGE, PANEL, VERBATIM, Axes, Figure, label, new_figure, panel

_MOST_BLOCKS = 64
_MOST_SPELLS = 80


def overview(result: Any, *panels: Callable[[Axes], Any]) -> Figure:
    """Draw `panels`, each a function of its axes, beside the `history` and `activity` that a result has.

    This is the picture that ``--plot`` writes.
    """
    drawers = list(panels)
    if len(getattr(result, "history", ())) > 1 or not drawers:
        drawers.append(lambda ax: history(result, ax=ax))
    if len(getattr(result, "block_stats", ())) > 1:
        drawers.append(lambda ax: activity(result, ax=ax))
    figure = new_figure(PANEL[0] * len(drawers), PANEL[1] + 0.6)
    for draw, ax in zip(drawers, figure.subplots(1, len(drawers), squeeze=False)[0], strict=True):
        draw(ax)
    return figure


def history(result: Any, *, ax: Axes | None = None) -> Figure:
    """Draw the residual against time, for one result or a mapping from labels to results.

    A search for the most probable assignment is drawn as its energy and its lower bound.
    """
    runs = result if isinstance(result, Mapping) else {"": result}
    checks = {label(name, 40): getattr(run, "history", ()) for name, run in runs.items()}
    bounded = all(run and "energy" in run[-1].details for run in checks.values())
    figure, ax = panel(ax, "energy and lower bound" if bounded else "residual")
    for name, run in checks.items():
        if bounded:
            _energies(ax, name, run)
        else:
            residuals = np.array([check.residual for check in run])
            shown = np.where((residuals > 0) & (residuals < 1e300), residuals, np.nan)
            ax.plot([check.seconds for check in run], shown, ".-" if len(run) < 80 else "-", label=name)
    if not bounded and any(np.isfinite(line.get_ydata()).any() for line in ax.lines):
        ax.set_yscale("log")
    ax.set_xlabel("seconds")
    ax.locator_params("x", nbins=4)
    ax.grid(alpha=0.25)
    if bounded or isinstance(result, Mapping):
        for text in ax.legend(
            ax.lines, [str(line.get_label()) for line in ax.lines], frameon=False
        ).get_texts():
            text.set(**VERBATIM)
    return figure


def activity(result: Any, title: str = "activity", *, ax: Axes | None = None) -> Figure:
    """Draw when each block worked and stalled. A gap is a wait, for a neighbour or for a shared core."""
    every = getattr(result, "block_stats", ())
    blocks = [stats for stats in every[:_MOST_BLOCKS] if stats.activity]
    figure, ax = panel(ax, title + f", first {_MOST_BLOCKS} blocks" * (len(every) > _MOST_BLOCKS))
    # Only the first spells are on record and legible, so the picture ends where the first block's do.
    start = min((stats.activity[0][0] for stats in blocks), default=0.0)
    cut = [stats.activity[_MOST_SPELLS][0] for stats in blocks if len(stats.activity) > _MOST_SPELLS]
    end = min(cut) if cut else max((stats.activity[-1][1] for stats in blocks), default=1.0)
    for stalled, colour, name in ((False, BLUE, "working"), (True, ORANGE, "stalled")):
        for stats in blocks:
            spells = [(a, b - a) for a, b, kind in stats.activity if kind == stalled and a < end]
            if spells:
                ax.broken_barh(spells, (stats.index - 0.4, 0.8), color=colour, linewidth=0, label=name)
                name = ""
    clock = "sweeps, on the modelled clock" if any(stats.modelled for stats in blocks) else "seconds"
    ax.set_xlabel(clock + " (the start of the run)" * bool(cut))
    ax.set(xlim=(start, max(end, start + 1e-6)), ylabel="block")
    ax.locator_params("x", nbins=4)
    ax.locator_params("y", integer=True, min_n_ticks=1)
    ax.invert_yaxis()
    if blocks:
        ax.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False, borderaxespad=0)
    return figure


def _energies(ax: Axes, name: str, run: Any) -> None:
    seconds = [check.seconds for check in run]
    for key, style in (("energy", "-"), ("lower_bound", "--")):
        values = np.array([check.details.get(key) for check in run], float)
        if np.isfinite(values).any():
            text = f"{name} {key.replace('_', ' ')}".strip()
            ax.plot(seconds, np.where(np.isfinite(values), values, np.nan), style, label=text)
