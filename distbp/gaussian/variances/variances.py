"""Marginal variances of a Gaussian field: exact where that is affordable, and estimated elsewhere."""

from contextlib import closing
from typing import Any

from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.matrix.equilibration import Form
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import Source, Streamed, source_of
from distbp.gaussian.matrix.spectrum import is_dominant
from distbp.gaussian.methods.base import FLOPS_PER_SECOND
from distbp.gaussian.variances.exact import exact, substitute
from distbp.gaussian.variances.options import VarianceOptions, Variances
from distbp.gaussian.variances.proper import load_proper
from distbp.runtime.block import Block, Step
from distbp.runtime.run import Run

# `auto` factors if that takes a few minutes of one core at most, or no longer than the estimator would, whose
# draws are far slower and less informative where the matrix is not diagonally dominant.
_AFFORDABLE_FLOPS = 1e12
_CHEAP_PER_ENTRY, _DOMINANT_PER_ENTRY, _OTHER_PER_ENTRY = 5e3, 4e4, 1e6


def variances(A: Any, **options: Any) -> Variances:
    """Return the marginal variances of the Gaussian field with precision matrix `A`.

    Parameters
    ----------
    A : sparse matrix or array
        Symmetric and positive definite. It may be a source of rows, as for `distbp.solve`.
    method : {"auto", "exact", "estimate", "min-sum"}
        ``"auto"`` is exact unless that would not fit in memory or take many minutes. Then it estimates,
        without bias and with standard errors. ``"min-sum"`` gives the beliefs of message passing, which on
        a graph with loops are not the true variances.
    covariances : bool
        Also return the covariance at each stored entry of `A`. This needs the exact method.
    samples : int
        Also return this many draws from the field. They depend on `seed`, the method and the blocks.
    accuracy : float
        An estimate runs until the root mean square of its relative standard errors is this small.
        The default is 0.02.
    **options
        `workers`, `cluster`, `blocks`, `partitioner`, `time_limit`, `memory_limit`, `seed`, `callback` and
        `progress`, as in `distbp.solve`. `maxiter` limits an estimate's samples. Min-sum also takes `c`,
        `sweep`, `damping` and `rtol`.

    Returns
    -------
    Variances
        With `values`, `exact`, `stderr`, `log_det`, `covariances` and `samples`.

    Raises
    ------
    InputError
        If `A` is singular or indefinite, or the chosen method does not fit in memory.
    NotConvergedError
        If the time runs out before there is an answer, or an iterative method fails.

    Examples
    --------
    >>> v = variances([[2.0, -1.0], [-1.0, 2.0]], covariances=True)
    >>> v.values.round(4), v.exact, round(v.log_det, 4)
    (array([0.6667, 0.6667]), True, 1.0986)
    >>> float(v.covariances[0, 1].round(4))
    0.3333
    """
    parsed = VarianceOptions.for_matrix(A, options)
    with Run(parsed) as run:
        return marginalise(source_of(A, run, zeros=parsed.covariances), parsed, run)[0]


def marginalise(
    source: Source, options: VarianceOptions, run: Run, b: Vector | None = None
) -> tuple[Variances, Vector | None]:
    """Return the variances, and A^-1 b if there is a `b` and a factor was made on the way."""
    options.check_grid(source.size)
    if options.samples:
        what, remedy = f"drawing {options.samples:,} samples", "draw fewer at a time, with different seeds"
        run.require_memory(24 * options.samples * source.size, what, remedy, driver=True)
    if isinstance(source, Streamed):
        run.require_memory(32 * source.size, "gathering the variances", driver=True)
        source.check_ids()
    if options.method == "min-sum":
        from distbp.gaussian.variances.beliefs import beliefs

        return beliefs(source, options, run), None
    if options.method != "estimate":
        with closing(Deployment("exact", source, options.for_solver(), inverse=True)) as factor:
            insisted = options.method == "exact" or options.covariances
            if insisted or factor.may_fit(run):
                load_proper(factor, run)
            if insisted or _affordable(factor, run):
                factor.place(run, "leave out covariances" if options.covariances else "use method='estimate'")
                result = exact(factor, options, run)
                return result, None if b is None else substitute(factor, b[:, None], run)[:, 0]
    from distbp.gaussian.variances.estimator import estimate

    return estimate(source, options, run), None


def _affordable(factor: Deployment, run: Run) -> bool:
    entries = factor.source.entries

    def within(per_entry: float) -> bool:
        # Inversion takes twice the factor's operations again. Even under a short time limit, a factor that is
        # far cheaper than the estimator is the better bet.
        in_time = max(run.deadline.remaining * FLOPS_PER_SECOND / 4, _CHEAP_PER_ENTRY * entries)
        limit = min(max(_AFFORDABLE_FLOPS, per_entry * entries), in_time)
        return factor.analyse(run, limit).flops <= limit and factor.fits(run)

    return within(_DOMINANT_PER_ENTRY) or (
        factor.may_fit(run) and not factor.run(_dominant, lambda _: None, run)[0] and within(_OTHER_PER_ENTRY)
    )


def _dominant(block: Block, _: None) -> Step[bool]:
    matrix, _scale = yield from resident(block).operator.formed(block, Form.DEFINITE)
    return (yield from is_dominant(block, matrix))
