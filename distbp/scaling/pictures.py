"""A picture for each experiment."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distbp.plots.canvas import new_figure, save
from distbp.scaling.cases import FILES, Case
from distbp.scaling.description import ANSWERS, Experiment
from distbp.scaling.measurement import SPLIT, Row


def draw(experiment: Experiment, rows: Sequence[Row], path: Path) -> None:
    figure = new_figure(3.6 * len(experiment.y) + 2.5 * bool(experiment.varied), 3.3)
    figure.set_dpi(80)
    kind = " or ".join(sorted({row["time"] for row in rows}))
    series: dict[str, list[tuple[str, Row]]] = {}
    for case, row in zip(experiment.cases, rows, strict=True):
        label = ", ".join(f"{name}={_shown(case, name)}" for name in experiment.varied)
        series.setdefault(label, []).append((_shown(case, experiment.x), row))
    for ax, name in zip(figure.subplots(1, len(experiment.y), squeeze=False)[0], experiment.y, strict=True):
        if name == "split":
            _draw_split(ax, [(f"{x}\n{label}", row) for label, points in series.items() for x, row in points])
            ax.set_ylabel(f"seconds a block, {kind}")
        else:
            for label, points in series.items():
                values = [_number(row, name) for _, row in points]
                ax.plot([x for x, _ in points], values, "o-", label=label)
            ax.set_ylabel(
                {"seconds": f"seconds, {kind}", "ticks": "time in sweeps, modelled"}.get(name, name)
            )
            if name in ("messages", "bytes", "residual") and any(_number(row, name) > 0 for row in rows):
                ax.set_yscale("log")
            elif name not in ANSWERS:
                ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
        ax.set_xlabel(experiment.x)
    if experiment.varied:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=7)
    figure.suptitle(experiment.name)
    save(figure, path)


def _draw_split(ax: Any, points: Sequence[tuple[str, Row]]) -> None:
    bottoms = [0.0] * len(points)
    for part in SPLIT:
        heights = [_number(row, part, 0.0) for _, row in points]
        ax.bar([x for x, _ in points], heights, bottom=bottoms, label=part)
        bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    ax.margins(y=0.35)
    ax.legend(ncols=3, fontsize=7)


def _shown(case: Case, name: str) -> str:
    return Path(case[name]).name if name in FILES else str(case[name])


def _number(row: Row, name: str, missing: float = math.nan) -> float:
    return missing if row.get(name) in (None, "") else float(row[name])
