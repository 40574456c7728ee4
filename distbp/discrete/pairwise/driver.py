"""Run min-sum on a pairwise model: choose its order, c and blocks, and put the blocks' answers together."""

from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.gap import Minimum, Yardstick
from distbp.discrete.options import MapOptions
from distbp.discrete.pairwise.layout import ModelPiece, ModelPieces
from distbp.discrete.pairwise.model import LARGE, PairwiseModel
from distbp.discrete.pairwise.scales import Scales, scales_of
from distbp.discrete.pairwise.terms import TABLE
from distbp.discrete.pairwise.trws import EDGE_WORK, BlockLabels, SavedLabels, TrwsSettings, label_block
from distbp.errors import InputError
from distbp.runtime.run import Run
from distbp.runtime.session import Session
from distbp.runtime.shares import in_proportion
from partitioners._core.interruption import poll_before
from partitioners._core.segments import lengths, pointers, spans
from partitioners.ranges import geometric

# Local search gets at least as many rounds as this much work pays for, up to a limit.
_SEARCH_WORK, _MOST_ROUNDS = 4e7, 300
_SECONDS_PER_WORK = 1.5e-7
_COARSE_START_ABOVE = 2000
_BYTES_PER_EDGE, _BYTES_PER_NODE = 110, 110


def run_min_sum(
    model: PairwiseModel, yardstick: Yardstick, best: Minimum, options: MapOptions, run: Run, brief: bool
) -> Minimum:
    """Return what reweighted min-sum makes of `best`, feasible or not. A `brief` run searches little."""
    order = None if model.is_grid else _leaves_first(model)
    poll_before(len(model.edges))
    earlier = _earlier_ends(model, order)
    forest = np.bincount(earlier, minlength=1).max() <= 1
    c = _reweighting(model, options.c, forest)
    settings = _settings(model, scales_of(model, yardstick), options, forest)
    settings = settings._replace(search_rounds=None) if brief else settings
    seconds = _SECONDS_PER_WORK * _work(model)
    placement = options.placement(seconds, model.n_variables)
    _check_memory(model, settings, run, placement.blocks)
    with Session(options, placement) as session:
        assignment = _blocks(model, options, session.speeds(run, seconds))
        poll_before(len(model.edges))
        pieces = ModelPieces(model, order, assignment, c)
        # Without a checkpoint, a large run recovers from a lost actor by making its messages again.
        saves = options.checkpoint is not None or (placement.workers and len(model.costs) <= LARGE)
        rows = pointers(lengths(model.label_ptr)[earlier] // settings.row_length) if saves else None
        del earlier, assignment

        def inputs(block: int) -> tuple[ModelPiece, TrwsSettings, SavedLabels]:
            poll_before(len(model.edges))
            piece, start = pieces[block], max(best.iterations, run.saved.iteration if run.saved else 0)
            first_check = int(options.maxiter is None or options.maxiter > start)
            criteria = replace(settings.criteria, start=start, first_check=first_check)
            return piece, settings._replace(criteria=criteria), _saved(piece, rows, best, run)

        answers = session.run(label_block, inputs, run)
    return _assembled(model, answers, settings.scales)


def _adjacency(model: PairwiseModel) -> Any:
    from scipy.sparse import csr_array

    ends = model.edges.reshape(-1), model.edges[:, ::-1].reshape(-1)
    return csr_array((np.ones(model.edges.size, np.float32), ends), shape=(model.n_variables,) * 2)


def _leaves_first(model: PairwiseModel) -> np.ndarray:
    """Return a reversed breadth-first order: its chains are long, and in a forest parents come last."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    return reverse_cuthill_mckee(_adjacency(model), symmetric_mode=True).astype(np.int32)


def _earlier_ends(model: PairwiseModel, order: np.ndarray | None) -> np.ndarray:
    first, second = model.edges[:, 0], model.edges[:, 1]
    if order is None:
        return first
    rank = np.argsort(order)
    return np.where(rank[first] < rank[second], first, second)


def _reweighting(model: PairwiseModel, c: Any, forest: bool) -> np.ndarray | None:
    """Return c for each edge, or None for the weights of monotonic chains."""
    if not isinstance(c, str):
        weights = model.per_edge(c, "c")
        for wrong in weights[~((weights >= 1e-6) & (weights <= 1e3))][:1]:
            raise InputError(f"c must be from 1e-6 to 1000 for a discrete model, not {wrong:g}")
        return weights
    if c == "convex":
        return 1 / np.bincount(model.edges.reshape(-1), minlength=1)[model.edges].max(axis=1)
    # Every spanning forest of a forest holds every edge, so there the tree-reweighted c is 1.
    return np.ones(len(model.edges)) if c == "plain" or forest else None


def _work(model: PairwiseModel) -> float:
    """Return the rough cost of a sweep, in units of one label of one edge."""
    labels = len(model.costs) / model.n_variables
    per_edge = labels * (1 + labels / 8 if model.coupling.kind == TABLE else 1)
    return (len(model.edges) + model.n_variables / 2) * (EDGE_WORK + per_edge)


def _settings(model: PairwiseModel, scales: Scales, options: MapOptions, forest: bool) -> TrwsSettings:
    sequential = options.sweep == "sequential"
    # Updating both messages of an edge from each other's old values oscillates.
    damping = options.damping if options.damping is not None else 0.0 if sequential else 0.5
    coarse = (
        model.is_grid
        and model.n_variables > _COARSE_START_ABOVE
        and sequential
        and isinstance(options.c, str)
        and options.c == "auto"
        and not forest
        and _smooths(model)
    )
    return TrwsSettings(
        criteria=options.criteria(),
        scales=scales,
        sweep=options.sweep,
        damping=float(damping),
        paired=bool(not sequential or damping or options.min_marginals or forest),
        forest=bool(forest),
        coarse_grid=model.shape if coarse else None,
        min_marginals=bool(options.min_marginals),
        search_rounds=int(min(_MOST_ROUNDS, _SEARCH_WORK / _work(model))),
        row_length=int(np.gcd.reduce(lengths(model.label_ptr)) if model.ragged else model.label_ptr[1]),
        seed=options.seed,
    )


def _smooths(model: PairwiseModel) -> bool:
    """Say whether all edges share finite costs that favour equal labels, as merging cells assumes."""
    kind, _, weights, tables, starts = model.coupling
    if kind != TABLE:
        return True
    labels = model.label_ptr[1]
    return bool(
        len(starts) == 1
        and 0 <= weights.min() <= weights.max() < np.inf
        and tables.max() < np.inf
        and (tables[: labels**2 : labels + 1] == tables.min()).all()
    )


def _check_memory(model: PairwiseModel, settings: TrwsSettings, run: Run, blocks: int) -> None:
    labels = (
        lengths(model.label_ptr)[model.edges].mean()
        if model.ragged and len(model.edges)
        else model.label_ptr[1]
    )
    copies = 4 if settings.sweep == "parallel" else 1 + settings.paired + 0.3 * bool(settings.coarse_grid)
    copies += settings.scales.steep * (1 + settings.paired)
    item = np.dtype(settings.scales.dtype).itemsize
    messages = item * labels * len(model.edges)
    beliefs = item * settings.min_marginals * len(model.costs)
    # The blocks pad their tables, which copies them, and several blocks are each sent a copy first.
    tables = model.coupling.tables.nbytes
    graph = _BYTES_PER_EDGE * len(model.edges) + _BYTES_PER_NODE * model.n_variables
    on_driver = 3 * (run.options.checkpoint is not None) * messages + 2 * beliefs + tables
    on_blocks = copies * messages + (1 + (blocks > 1)) * tables + graph
    run.require_memory(on_driver + on_blocks, "min-sum on this model")
    run.require_memory(on_driver + graph / 2, "the driver of min-sum on this model", driver=True)


def _blocks(model: PairwiseModel, options: MapOptions, speeds: list[float]) -> np.ndarray:
    count = len(speeds)
    named = isinstance(options.partitioner, str)
    if options.auto_partition and count == 1:
        return np.zeros(model.n_variables, np.int32)
    if model.is_grid and (options.auto_partition or (named and options.partitioner == "geometric")):
        return in_proportion(model.n_variables, speeds, lambda pieces: geometric(model.shape, pieces, None))
    return options.partition(_adjacency(model), count, speeds)


def _saved(piece: ModelPiece, rows: np.ndarray | None, best: Minimum, run: Run) -> SavedLabels:
    saved = SavedLabels(None if rows is None else rows[piece.edges], bound=best.lower_bound)
    if best.energy < np.inf:
        saved = saved._replace(labels=best.assignment.reshape(-1)[piece.nodes])
    if run.saved is None:
        return saved
    arrays = run.saved.arrays
    if rows is not None and "messages" in arrays:
        places = spans(rows[piece.edges], rows[piece.edges + 1] - rows[piece.edges])
        saved = saved._replace(messages=arrays["messages"][places])
    if saved.labels is None or run.saved.iteration > best.iterations:
        saved = saved._replace(labels=arrays["labels"][piece.nodes])
    return saved._replace(bound=max(saved.bound, float(arrays["bound"][0])))


def _assembled(model: PairwiseModel, answers: list[BlockLabels], scales: Scales) -> Minimum:
    labels = np.empty(model.n_variables, np.int64)
    last = answers[0]
    for answer in answers:
        labels[answer.nodes] = answer.labels
    extras = {} if last.beliefs is None else _min_marginals(model, answers, scales)
    labels = labels.reshape(model.shape)
    return Minimum(labels, last.energy, last.bound, last.reason, "min-sum", last.iterations, **extras)


def _min_marginals(model: PairwiseModel, answers: list[BlockLabels], scales: Scales) -> dict[str, Any]:
    counts = lengths(model.label_ptr)
    table = np.full((model.n_variables, counts.max()), np.inf, scales.dtype)
    for answer in answers:
        nodes = answer.nodes
        beliefs = np.asarray(answer.beliefs)
        if model.ragged:
            table.reshape(-1)[spans(nodes * np.int64(table.shape[1]), counts[nodes])] = beliefs
        else:
            table[nodes] = beliefs.reshape(len(nodes), -1)
    # Beliefs that tie at the fixed point are only as equal as the messages have converged.
    tie = (1e-6 if scales.dtype == np.float64 else 1e-4) * scales.fine
    unique = bool(((table <= tie).sum(axis=1) == 1).all())
    return {"min_marginals": table.reshape(*model.shape, -1), "unique": unique}
