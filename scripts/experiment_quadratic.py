"""Reweighted min-sum on Ruozzi and Tatikonda's small examples: writes CSV tables and plots.

python scripts/experiment_quadratic.py [--output DIR]
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import distbp
from distbp import covers
from distbp.gaussian.matrix.checks import check_matrix
from distbp.gaussian.methods.relaxation.messages import Messages
from distbp.plots.canvas import BLUE, GREY, ORANGE, new_figure, panel, save

HARD = np.array([[45.0, 21, 23, -42], [21, 83, 8, -32], [23, 8, 14, -29], [-42, -32, -29, 134]])
ONES = np.ones(4)
ACCURACY = 1e-6
LINES = {"parallel": "-", "sequential": "--"}


def four_nodes(p: float) -> np.ndarray:
    """Return the example that is positive definite for |p| < 0.5 and walk-summable for |p| < 0.390388."""
    return np.array([[1, p, -p, -p], [p, 1, -p, 0], [-p, -p, 1, -p], [-p, 0, -p, 1]])


def errors(A: np.ndarray, c: float, sweep: str, damping: float = 0.0, most: int = 3000) -> list[float]:
    """Return the error's norm after each sweep, until it is below `ACCURACY`, enormous, or NaN."""
    messages = Messages(check_matrix(A).local, sweep)
    messages.restart(c, damping)
    x, truth, norms = np.zeros(4), np.linalg.solve(A, ONES), []
    while len(norms) < most and (not norms or ACCURACY <= norms[-1] < 1e12):
        messages.sweep(ONES, np.empty(0), x)
        norms.append(float(np.linalg.norm(x - truth)))
    return norms


def sweeps_needed(A: np.ndarray, c: float, sweep: str, damping: float = 0.0) -> int | None:
    """Return the sweeps until the error's norm is below `ACCURACY`, or None."""
    norms = errors(A, c, sweep, damping)
    return len(norms) if norms[-1] < ACCURACY else None


def draw_errors(ax: Any, norms: list[float], **style: Any) -> None:
    (line,) = ax.semilogy(range(1, len(norms) + 1), norms, **style)
    if np.isnan(norms[-1]):
        ax.plot(len(norms) - 1, norms[-2], "x", color=line.get_color(), markersize=8, markeredgewidth=2)
    ax.set(xlabel="sweeps", ylabel="error", ylim=(ACCURACY, 1e4))


def error_against_sweeps(folder: Path) -> None:
    figure, rows = new_figure(11, 3.6), []
    for ax, p in zip(figure.subplots(1, 3), (0.3, 0.398, 0.4), strict=True):
        panel(ax, f"p = {p}" + ", walk-summable" * (p < 0.39))
        for c, colour in ((1, ORANGE), (2, BLUE)):
            for sweep, line in LINES.items():
                norms = errors(four_nodes(p), c, sweep)
                rows += [(p, c, sweep, k, norm) for k, norm in enumerate(norms, 1)]
                draw_errors(ax, norms, color=colour, linestyle=line, label=f"c = {c}, {sweep}")
        ax.set_xlim(0, 25 if p < 0.39 else 60)
    figure.axes[0].legend(frameon=False)
    write(folder / "quadratic_errors", figure, ("p", "c", "sweep", "sweeps", "error"), rows)


def sweeps_against_weight(folder: Path) -> None:
    figure, rows, weights = new_figure(11, 3.6), [], np.arange(-100, 101) / 10
    for ax, p in zip(figure.subplots(1, 3, sharey=True), (0.3, 0.4, 0.49), strict=True):
        panel(ax, f"p = {p}")
        for (sweep, line), colour in zip(LINES.items(), (ORANGE, BLUE), strict=True):
            counts = [sweeps_needed(four_nodes(p), c, sweep) if c else None for c in weights]
            rows += [(p, c, sweep, count) for c, count in zip(weights, counts, strict=True) if c]
            ax.semilogy(weights, np.array(counts, float), line, color=colour, label=sweep)
        ax.axvline(1, color=GREY, linewidth=0.8, label="plain min-sum")
        ax.set(xlabel="c", xlim=(-10, 10))
    figure.axes[0].set_ylabel("sweeps to an error of 1e-6")
    figure.axes[0].legend(frameon=False, loc="upper left")
    write(folder / "quadratic_weights", figure, ("p", "c", "sweep", "sweeps"), rows)


def damping_on_the_hard_example(folder: Path) -> None:
    figure, rows, dampings = new_figure(9, 3.6), [], np.arange(91) / 100
    left, right = figure.subplots(1, 2)
    panel(left, "c = 5")
    for sweep, damping, colour in (("parallel", 0, ORANGE), ("parallel", 0.5, BLUE), ("sequential", 0, BLUE)):
        label = sweep + f", damping {damping}" * (damping > 0)
        draw_errors(left, errors(HARD, 5, sweep, damping), color=colour, linestyle=LINES[sweep], label=label)
    panel(right, "Sweeps to an error of 1e-6")
    for c, colour in ((5, BLUE), (-5, GREY)):
        for sweep, line in LINES.items():
            counts = [sweeps_needed(HARD, c, sweep, damping) for damping in dampings]
            rows += [(c, sweep, *pair) for pair in zip(dampings, counts, strict=True)]
            right.semilogy(dampings, np.array(counts, float), line, color=colour, label=f"c = {c}, {sweep}")
    right.set(xlabel="damping", ylabel="sweeps")
    left.legend(frameon=False)
    right.legend(frameon=False, loc="lower right")
    write(folder / "quadratic_damping", figure, ("c", "sweep", "damping", "sweeps"), rows)


def against_diagonal_loading(folder: Path) -> None:
    rows = []
    for name, A in (*((f"p = {p}", four_nodes(p)) for p in (0.4, 0.45, 0.49)), ("4 x 4", HARD)):
        reweighted = distbp.solve(A, ONES, method="min-sum")
        others = distbp.solve(A, ONES, method="gauss-seidel"), covers.diagonal_loading(A, ONES)
        rows.append((name, round(reweighted.c, 2), *(result.iterations for result in (reweighted, *others))))
    header = "matrix", "c", "min-sum", "gauss-seidel", "diagonal loading"
    write(folder / "quadratic_baselines", None, header, rows)


def write(stem: Path, figure: Any, header: Sequence[str], rows: list[Any]) -> None:
    with stem.with_suffix(".csv").open("w", newline="") as table:
        csv.writer(table).writerows([header, *rows])
    if figure is not None:
        save(figure, stem.with_suffix(".png"))
    print(f"wrote {stem}.csv{' and .png' * (figure is not None)}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder to write to")
    folder = parser.parse_args(arguments).output
    folder.mkdir(parents=True, exist_ok=True)
    error_against_sweeps(folder)
    sweeps_against_weight(folder)
    damping_on_the_hard_example(folder)
    against_diagonal_loading(folder)


if __name__ == "__main__":
    main()
