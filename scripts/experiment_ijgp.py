"""IJGP(i) against belief propagation and mini-clustering MC(i): writes CSV tables and plots.

python scripts/experiment_ijgp.py [--cpcs DIR] [--output DIR] [--share 0.1] [--only random grid]
"""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from experiment_quadratic import write
from scipy.special import rel_entr

import distbp
from distbp import gallery
from distbp.plots.canvas import BLUE, GREY, ORANGE, new_figure, panel

BOUNDS = (2, 5, 8, 11)
ITERATIONS = (1, 2, 3, 5, 10)
MEASURES = ("KL distance", "absolute error", "relative error", "processor seconds")
CPCS = ("cpcs54", "cpcs360b", "cpcs422b")
NOISES = (0.22, 0.32, 0.51, 0.65)
CODING_BOUNDS = (2, 5, 8)
COLOURS = {"ijgp": BLUE, "mini-clustering": ORANGE, "bp": GREY}
LINES = (":", "--", "-.", "-")

Instance = tuple[distbp.Model, dict[int, int]]


class Setting(NamedTuple):
    method: str
    ibound: int | None
    iterations: int | None

    def label(self) -> str:
        return {"bp": "BP", "ijgp": f"IJGP({self.ibound})"}.get(self.method, f"MC({self.ibound})")

    def run(self, model: distbp.Model, evidence: dict[int, int]) -> tuple[Any, float]:
        """Return the result and its processor time. IJGP and MC share their elimination order."""
        options = {"ibound": self.ibound, "order": self.ibound and "min-fill", "maxiter": self.iterations}
        start = time.process_time()
        result = distbp.marginals(model, evidence, method=self.method, workers=0, **options)
        return result, time.process_time() - start


SETTINGS = (
    *(Setting("bp", None, k) for k in ITERATIONS),
    *(Setting("ijgp", i, k) for i in BOUNDS for k in ITERATIONS),
    *(Setting("mini-clustering", i, None) for i in BOUNDS),
)


def errors(exact: np.ndarray, found: np.ndarray, variables: int) -> tuple[float, float, float]:
    """Return the KL distance per variable, and the absolute and relative error per state."""
    gap = np.abs(found - exact)
    return rel_entr(exact, found).sum() / variables, gap.mean(), (gap[exact > 0] / exact[exact > 0]).mean()


def mean_errors(instances: Iterable[Instance]) -> dict[Setting, np.ndarray]:
    """Return each setting's `MEASURES` over the unobserved variables, averaged over the instances."""
    found: dict[Setting, list[Any]] = {setting: [] for setting in SETTINGS}
    for model, evidence in instances:
        free = np.repeat([v not in evidence for v in range(model.n_variables)], model.cardinalities)
        exact = distbp.marginals(model, evidence, method="exact", workers=0).probabilities[free]
        for setting in SETTINGS:
            result, seconds = setting.run(model, evidence)
            wrong = errors(exact, result.probabilities[free], model.n_variables - len(evidence))
            found[setting].append((*wrong, seconds))
    return {setting: np.mean(rows, axis=0) for setting, rows in found.items()}


def observed_cases(models: Sequence[distbp.Model], observed: int) -> Iterator[Instance]:
    for seed, model in enumerate(models):
        yield model, gallery.sampled_evidence(model, observed, seed=seed)


def shown(error: float) -> float:
    """An answer that is exact to rounding gets no point on a logarithmic axis."""
    return error if error > 1e-15 else np.nan


def draw_against_bound(ax: Any, means: dict[Setting, np.ndarray], measure: int) -> None:
    last = ITERATIONS[-1]
    for method, name, iterations in (("ijgp", "IJGP(i)", last), ("mini-clustering", "MC(i)", None)):
        values = [shown(means[Setting(method, i, iterations)][measure]) for i in BOUNDS]
        ax.semilogy(BOUNDS, values, "o-", color=COLOURS[method], markersize=4, label=name)
    ax.semilogy(BOUNDS, [means[Setting("bp", None, last)][measure]] * len(BOUNDS), color=GREY, label="BP")
    ax.set(xlabel="i", xticks=BOUNDS)


def draw_against_iterations(ax: Any, means: dict[Setting, np.ndarray], measure: int) -> None:
    for setting, line in zip(SETTINGS[:: len(ITERATIONS)], ("-", *LINES), strict=False):
        values = [shown(means[setting._replace(iterations=k)][measure]) for k in ITERATIONS]
        ax.semilogy(ITERATIONS, values, line, color=COLOURS[setting.method], label=setting.label())
    ax.set(xlabel="iterations", xticks=ITERATIONS)


def accuracy(folder: Path, name: str, cases: dict[int, Sequence[distbp.Model]]) -> None:
    """Write one family's table and picture. `cases` maps a number of observations to the instances."""
    figure, rows = new_figure(12, 10), []
    grid = figure.subplots(2 * len(cases), len(MEASURES), sharey="col")
    for k, (observed, models) in enumerate(cases.items()):
        means = mean_errors(observed_cases(models, observed))
        rows += [(observed, len(models), *key, *(f"{x:.4g}" for x in row)) for key, row in means.items()]
        for axes, draw in zip(grid[2 * k :], (draw_against_bound, draw_against_iterations), strict=False):
            for measure, ax in enumerate(axes):
                draw(panel(ax, f"{MEASURES[measure]}, {observed} observed")[1], means, measure)
            axes[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(
        name + " (no point: exact)" * any(float(row[5]) <= 1e-15 for row in rows),
        x=0.01,
        ha="left",
        fontweight="bold",
    )
    write(folder / f"ijgp_{name}", figure, ("observed", "instances", *Setting._fields, *MEASURES), rows)


def bit_errors(noise: float, count: int, settings: Sequence[Setting]) -> np.ndarray:
    """Return, for each instance and setting, the share of wrong information bits and the time."""
    found = np.empty((count, len(settings), 2))
    for seed in range(count):
        model, sent = gallery.coding_network(200, parents=4, noise=noise, seed=seed)
        for k, setting in enumerate(settings):
            result, seconds = setting.run(model, {})
            decoded = result.probabilities.reshape(-1, 2).argmax(axis=1)
            found[seed, k] = (decoded != sent)[:200].mean(), seconds
    return found


def coding(folder: Path, count: int) -> None:
    settings = [Setting("bp", None, 30), *(Setting("ijgp", i, 30) for i in CODING_BOUNDS)]
    settings += [Setting("mini-clustering", i, None) for i in CODING_BOUNDS]
    found = np.array([bit_errors(noise, count, settings) for noise in NOISES])
    means, spread = found.mean(axis=1), found[..., 0].std(axis=1) / np.sqrt(count)
    figure = new_figure(11, 4)
    for measure, ax in enumerate(figure.subplots(1, 2)):
        panel(ax, ("bit error rate (no point: no error)", "processor seconds")[measure])
        for k, setting in enumerate(settings):
            line = LINES[BOUNDS.index(setting.ibound)] if setting.ibound else "-"
            values = np.where(means[:, k, measure] > 0, means[:, k, measure], np.nan)
            style = {"color": COLOURS[setting.method], "linestyle": line, "markersize": 4}
            ax.semilogy(NOISES, values, marker="o", label=setting.label(), **style)
        ax.set(xlabel="noise", xticks=NOISES, xlim=(0.19, 0.68))
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    rows = [
        (noise, count, *setting, *(f"{x:.4g}" for x in (means[n, k, 0], spread[n, k], means[n, k, 1])))
        for n, noise in enumerate(NOISES)
        for k, setting in enumerate(settings)
    ]
    header = "noise", "instances", *Setting._fields, "bit error rate", "standard error", MEASURES[-1]
    write(folder / "ijgp_coding", figure, header, rows)


def main(arguments: Sequence[str] | None = None) -> None:
    families = ("random", "grid", *CPCS, "coding")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpcs", type=Path, help="folder with " + ", ".join(f"{name}.uai" for name in CPCS))
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder to write to")
    parser.add_argument("--share", type=float, default=1.0, help="share of the instances to run")
    parser.add_argument("--only", nargs="+", choices=families, default=families, help="families to run")
    given = parser.parse_args(arguments)
    given.output.mkdir(parents=True, exist_ok=True)
    few, many, codes = (max(1, round(given.share * count)) for count in (10, 100, 500))
    # Loading the kernels is not the time of any method.
    mean_errors(observed_cases([gallery.random_network(50)], 5))
    for name in given.only:
        if name == "coding":
            coding(given.output, codes)
        elif name not in CPCS:
            build, size = (gallery.random_network, 50) if name == "random" else (gallery.grid_network, (9, 9))
            models = [build(size, seed=seed) for seed in range(many)]
            accuracy(given.output, name, {0: models, 5: models})
        elif given.cpcs is None:
            print(f"skipped {name}: name its folder with --cpcs")
        else:
            model = distbp.read_model(given.cpcs / f"{name}.uai")
            accuracy(given.output, name, {0: [model], 30: [model] * few})


if __name__ == "__main__":
    main()
