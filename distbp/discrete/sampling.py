"""Exact draws from a model's distribution given the evidence."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.elimination.eliminator import Eliminator
from distbp.discrete.gibbs import as_distribution
from distbp.discrete.joingraph.budget import SECONDS
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import Part
from distbp.discrete.model.simplify import explained, reduce_model
from distbp.errors import InputError
from distbp.options import check_number
from distbp.results import Reason
from distbp.runtime.block import Block
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from distbp.runtime.shares import starts

_OPTIONS = frozenset({"seed", "time_limit", "memory_limit", "workers", "cluster", "blocks"})
# The entries that are eliminated in a second, the seconds of drawing one state, and the states of a chunk.
_ENTRIES_PER_SECOND, _STATE_SECONDS, _CHUNK = 2e8, 5e-8, 1 << 20


def sample(model: Any, count: int, evidence: Mapping[Any, Any] | None = None, **options: Any) -> np.ndarray:
    """Return `count` independent draws given the evidence: a row of state indices for each.

    The draws are exact. In a Bayesian network only the ancestors of the evidence need to be narrow.

    Parameters
    ----------
    model, evidence
        As for `marginals`.
    **options
        `seed`, `time_limit`, `memory_limit`, `workers`, `cluster` and `blocks`. A seed gives the same draws
        on any number of workers.

    Raises
    ------
    InputError
        If the evidence is impossible, or exact inference does not fit the limits.

    Examples
    --------
    >>> copies = Model([2, 2], [([0], [0.5, 0.5]), ([0, 1], [[1, 0], [0, 1]])], bayesian=True)
    >>> sample(copies, 2, {1: 1}).tolist()
    [[1, 1], [1, 1]]
    """
    settings = RunOptions.parse(options)
    settings.reject(*sorted(settings.given - _OPTIONS), because="to samples")
    model = as_distribution(model)
    given = resolve_evidence(model, evidence)
    with Run(settings) as run, explained(model, given):
        return draw(model, count, given, run)


class _Share(NamedTuple):
    eliminator: Eliminator
    columns: np.ndarray
    draws: range
    step: int


def draw(model: Model, count: int, evidence: Evidence, run: Run) -> np.ndarray:
    """Return the draws, which the run's blocks divide among them."""
    check_number("count", math.nan if count is None else count, 0, whole=True)
    options, part = run.options, Part(model, evidence)
    eliminator = Eliminator(part.model, _with_consequences(part), run.memory(), options.seed)
    entries, needed = eliminator.plan(maximizes=False)
    if entries > _ENTRIES_PER_SECOND * max(SECONDS, options.time_limit or 0):
        effort = (
            f"{entries:.2g} table entries; give a longer time_limit" if entries < math.inf else "far more"
        )
        raise InputError(
            "samples are drawn by exact inference, and this model is too wide for that under this evidence: "
            f"it takes {effort}. `marginals` can approximate"
        )
    placement = options.placement(_STATE_SECONDS * count * part.model.n_variables, max(count, 1))
    needed = needed * placement.blocks + 2 * 8 * count * model.n_variables
    run.require_memory(needed, "exact sampling", "draw fewer samples or observe more")
    ends = starts(count, [1.0] * placement.blocks)
    eliminator.send()
    step = max(1, _CHUNK // part.model.n_variables)
    with Session(options, placement) as session:
        parts = session.run(
            _draw_share, lambda k: _Share(eliminator, part.numbers, range(*ends[k : k + 2]), step), run
        )
    run.report(1, 0.0, Reason.EXACT)
    return np.concatenate(parts)


def _with_consequences(part: Part) -> Evidence:
    """Return the evidence, with the states that it and the zeros in the tables force."""
    model, evidence = part.model, part.evidence
    if model.compact or not model.has_zeros:
        return evidence
    core = Part(model, evidence, np.empty(0, np.int64))
    with part.blaming(), core.blaming():
        reduced = reduce_model(core.model, core.evidence)
    decided = reduced.numbers() < 0
    observed = evidence.observed.copy()
    observed[core.variables[decided]] = reduced.assignment(np.zeros_like(reduced.variables))[decided]
    return Evidence(observed, evidence.soft)


def _draw_share(block: Block, share: _Share) -> np.ndarray:
    block.control.abortable = True
    draws = np.empty((len(share.draws), len(share.columns)), np.int64)
    for start in range(0, len(draws), share.step):
        block.control.enforce()
        rows = draws[start : start + share.step]
        rows[:] = share.eliminator.assignments(share.draws[start], len(rows))[:, share.columns]
    return draws
