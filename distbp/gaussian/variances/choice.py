"""Which method finds the variances: the exact one where that is affordable, and an estimate elsewhere."""

from contextlib import ExitStack, closing

from distbp.gaussian.deployment import Deployment, resident
from distbp.gaussian.matrix.equilibration import Form
from distbp.gaussian.matrix.sources import Source, Streamed
from distbp.gaussian.matrix.spectrum import is_dominant
from distbp.gaussian.methods.base import FLOPS_PER_SECOND
from distbp.gaussian.variances.exact import Factored, require_room_for_samples
from distbp.gaussian.variances.options import Kriged, VarianceOptions, Variances
from distbp.gaussian.variances.proper import load_proper
from distbp.runtime.block import Block, Step
from distbp.runtime.run import Run

# `auto` factors if that takes a few minutes of one core at most, or no longer than the estimator would, whose
# draws are far slower and less informative where the matrix is not diagonally dominant.
_AFFORDABLE_FLOPS = 1e12
_CHEAP_PER_ENTRY, _DOMINANT_PER_ENTRY, _OTHER_PER_ENTRY = 5e3, 4e4, 1e6


def factor_for(source: Source, options: VarianceOptions, run: Run, exits: ExitStack) -> Factored | None:
    """Return the factor, which `exits` will free, if the variances are to be exact."""
    options.check_grid(source.size)
    require_room_for_samples(options.samples, source.size, run)
    require_room_for_variances(source, run)
    if options.method in ("min-sum", "estimate"):
        return None
    factor = exits.enter_context(closing(Deployment("exact", source, options.for_solver(), inverse=True)))
    insisted = options.method == "exact" or options.covariances
    if insisted or factor.may_fit(run):
        load_proper(factor, run)
    if not (insisted or _affordable(factor, run)):
        factor.close()
        return None
    factor.place(run, "leave out covariances" if options.covariances else "use method='estimate'")
    return Factored(factor, run)


def require_room_for_variances(source: Source, run: Run) -> None:
    """Refuse a source whose rows only the blocks hold, if this process cannot gather a value for each."""
    if isinstance(source, Streamed):
        run.require_memory(32 * source.size, "gathering the variances", driver=True)
        source.check_ids()


def marginalise(
    source: Source, factor: Factored | None, options: VarianceOptions, run: Run, kriged: Kriged | None = None
) -> Variances:
    """Return the variances, given what `factor_for` returned."""
    if factor:
        selected = factor.invert(options.covariances)
        return selected.result(run, factor.sample(options.samples, options.seed) if options.samples else None)
    if options.method == "min-sum":
        from distbp.gaussian.variances.beliefs import beliefs

        return beliefs(source, options, run)
    from distbp.gaussian.variances.estimator import estimate

    return estimate(source, options, run, kriged)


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
