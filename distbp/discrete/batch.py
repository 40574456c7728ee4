"""Marginals for a table of cases, which the blocks divide among them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distbp.discrete.elimination.eliminator import Eliminator, leaves_choice
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import Part
from distbp.discrete.model.simplify import Impossible, merged
from distbp.discrete.options import MarginalOptions
from distbp.discrete.queries import answer, every
from distbp.discrete.results import Marginals, exact_marginals
from distbp.results import Reason
from distbp.runtime.block import Block
from distbp.runtime.deadline import LimitReached
from distbp.runtime.run import Run
from distbp.runtime.session import Session

# The states that are handed to the kernel at a time, and the seconds that a factor takes in a narrow case.
_CHUNK, _FACTOR_SECONDS = 1 << 19, 1e-7
_DESCRIPTION = (
    "reason",
    "method",
    "iterations",
    "exact",
    "ibound",
    "residual",
    "log_z_kind",
    "marginal_change",
)


class _Share(NamedTuple):
    """A block's cases. Its `options` are those of a call for one case."""

    model: Model
    evidence: Evidence
    cases: np.ndarray
    query: np.ndarray
    options: MarginalOptions


class _Answers(NamedTuple):
    """`log_z` has a row for the estimates and one for each bound. `inexact` describes the worst case."""

    probabilities: np.ndarray
    log_z: np.ndarray
    inexact: dict[str, object]


def answer_cases(
    model: Model, evidence: Evidence, cases: np.ndarray, query: np.ndarray | None, run: Run
) -> Marginals:
    """Return a result with a row for each case, which also has the `evidence`."""
    options, wanted = MarginalOptions.of(run), every(model, query)
    options.reject(
        "checkpoint", "partitioner", "schedule", because="to cases, which blocks answer separately"
    )
    placement = options.placement(_FACTOR_SECONDS * len(cases) * model.n_factors, len(cases))
    held = 2 * 8 * len(cases) * (model.cardinalities[wanted].sum() + 3)
    remedy = "give a query or fewer cases"
    run.require_memory(held + 2 * model.tables.values.nbytes, "this table of cases", remedy, driver=True)
    memory = max(run.memory(share=MEMORY_SHARE) - held, run.memory() / 4) / max(placement.workers, 1)
    alone = replace(options, workers=0, cluster=None, blocks=None, callback=None, progress=False, delays=None)
    shares = np.array_split(cases, placement.blocks)
    with Session(options, placement) as session:
        parts = session.run(
            _answer_share,
            lambda k: _Share(model, evidence, shares[k], wanted, replace(alone, memory_limit=memory)),
            run,
        )
    probabilities = np.concatenate([part.probabilities for part in parts])
    log_z, lower, upper = np.concatenate([part.log_z for part in parts], axis=1)
    inexact = max((part.inexact for part in parts), key=_shortfall)
    possible = False if (upper == -math.inf).any() else True if (lower > -math.inf).all() else None
    fields = inexact | {"log_z_bounds": (lower, upper), "evidence_possible": possible}
    return exact_marginals(run, model, query, probabilities, log_z, **fields)


def _shortfall(fields: dict[str, object]) -> int:
    return bool(fields) + (not Reason(str(fields.get("reason", Reason.EXACT))).converged)


def _answer_share(block: Block, share: _Share) -> _Answers:
    block.control.abortable = True
    model, evidence, cases, query, options = share
    probabilities = np.full((len(cases), model.cardinalities[query].sum()), math.nan)
    log_z = np.full((3, len(cases)), math.nan)
    if leaves_choice(options):
        wanted = np.union1d(query, np.flatnonzero(cases.max(axis=0) >= 0))
        part = Part(model, evidence, wanted)
        eliminator = Eliminator(part.model, part.evidence, options.memory_limit or math.inf, options.seed)
        eliminator.share_order(part.numbers[wanted], len(cases), part.spread(cases.min(axis=0)) >= 0)
        step = max(1, _CHUNK // part.model.n_variables)
        for rows in (slice(start, start + step) for start in range(0, len(cases), step)):
            block.control.enforce()
            # How a noisy-OR is best unfolded depends on the case, which no order can make up for.
            probabilities[rows], found = eliminator.posteriors(
                part.spread(cases[rows]), part.numbers[query], reorders=not part.noisy
            )
            log_z[:, rows] = found + model.log_scale
    left = np.flatnonzero(np.isnan(log_z[0]))
    inexact: dict[str, object] = {}
    for done, c in enumerate(left):
        block.control.enforce()
        if block.control.stop:
            raise LimitReached("the run was stopped before there was an answer")
        # Blocks that share a process take turns, so each may use only its part of the time.
        seconds = max(block.control.deadline.remaining, 0.0) / (len(left) - done) / block.count
        try:
            with Run(replace(options, time_limit=seconds if seconds < math.inf else None)) as run:
                case = merged(evidence, Evidence(cases[c].astype(np.int64), {}))
                result = answer(model, case, query, None, run)
        except Impossible:
            log_z[:, c] = -math.inf
            continue
        probabilities[c], log_z[:, c] = result.probabilities, (result.log_z, *result.log_z_bounds)
        if not result.exact:
            inexact = max({name: getattr(result, name) for name in _DESCRIPTION}, inexact, key=_shortfall)
    return _Answers(probabilities, log_z, inexact)
