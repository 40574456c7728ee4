"""Cuts a plan into the subplans that blocks run, with the tables that must cross between them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.plan import PropagationPlan
from distbp.discrete.joingraph.tables.layout import BACKWARD, DOWN, FORWARD, QUERY, TOTAL, UP, ClusterGraph
from distbp.discrete.model.factors import positions
from distbp.discrete.model.simplify import Reduced
from distbp.runtime.options import RunOptions
from partitioners._core.interruption import poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import select

_NONE = np.empty(0, np.int64)


class Stage(NamedTuple):
    """Clusters that a block can visit without waiting, then the ends it sends and receives, by block."""

    clusters: np.ndarray
    sends: dict[int, np.ndarray]
    receives: dict[int, np.ndarray]


class Turns(NamedTuple):
    """An order of the variables in which no bucket sends to an earlier one, and each variable's `rank` in it.

    The buckets of ``order[ptr[t]:ptr[t + 1]]`` lie on block ``blocks[t]``.
    """

    order: np.ndarray
    rank: np.ndarray
    ptr: np.ndarray
    blocks: np.ndarray


class Subplan(NamedTuple):
    """One block's share of a plan, in its own numbering. `end_ids` and `table_ids` are the plan's."""

    graph: ClusterGraph
    end_ids: np.ndarray
    table_ids: np.ndarray
    visit_work: np.ndarray
    inward: list[Stage]
    loop: Stage
    outward: list[Stage]
    turns: Turns | None = None


def split(plan: PropagationPlan, reduced: Reduced, blocks: int, options: RunOptions) -> list[Subplan]:
    """Return the subplan of each block, which may have no clusters."""
    graph, groups, work = plan.graph, plan.groups, plan.visit_work
    sequences = plan.inward, plan.loop, plan.outward
    if plan.maximizes:
        # It iterates over the tree itself. A group's work goes to its first cluster, so no slice divides it.
        sequences = plan.inward, _NONE, plan.loop[::-1].copy()
        work = np.bincount(np.searchsorted(groups, groups), work, len(work))
    if blocks == 1 and options.auto_partition:
        inward, loop, outward = (Stage(clusters, {}, {}) for clusters in sequences)
        ends = np.arange(len(graph.kind))
        tables = np.arange(len(graph.table_ptr) - 1)
        return [Subplan(graph, ends, tables, work, [inward], loop, [outward])]
    return _cut(plan, sequences, work, _assign_blocks(plan, reduced, blocks, options), blocks)


def _assign_blocks(plan: PropagationPlan, reduced: Reduced, blocks: int, options: RunOptions) -> np.ndarray:
    """Return each cluster's block. A partition of the caller's is followed by its first variable."""
    if plan.block_of is not None:
        return plan.block_of
    from scipy import sparse

    graph = plan.graph
    groups = plan.groups.astype(np.int32)
    if not isinstance(options.partitioner, str):
        given = options.partition(sparse.csr_array((len(reduced.state_ptr) - 1,) * 2), blocks)
        return given[reduced.variables[graph.cluster_variables[graph.cluster_ptr[:-1]]]].astype(np.int64)
    writers, readers = _transfers(graph, (UP, FORWARD) if plan.exact or len(plan.loop) else (UP, DOWN))
    pairs = groups[graph.cluster[writers]], groups[graph.cluster[readers]]
    traffic = sparse.csr_array((plan.table_sizes[graph.table[writers]], pairs), (groups[-1] + 1,) * 2)
    work = plan.visit_work.copy()
    # Clusters on loops are visited in every iteration, the others twice in all.
    work[plan.loop] *= 10
    block_of = options.partition(traffic, blocks, node_weights=np.bincount(groups, work), edge_weights=True)
    return block_of[groups].astype(np.int64)


def _cut(
    plan: PropagationPlan,
    sequences: tuple[np.ndarray, ...],
    work: np.ndarray,
    block_of: np.ndarray,
    blocks: int,
) -> list[Subplan]:
    graph = plan.graph
    cluster_ptr, clusters, local_cluster = _grouped(block_of, blocks)
    end_ptr, ends, local_end = _grouped(block_of[graph.cluster], blocks)
    (inward, depth), (loop, _), (outward, _) = (
        _stages(plan, block_of, blocks, sequence, kinds, local_cluster, local_end)
        for sequence, kinds in zip(sequences, ((UP,), (FORWARD, BACKWARD), (DOWN,)), strict=True)
    )
    turns = _turns(plan.groups, depth, block_of) if plan.maximizes else None
    subplans = []
    for k in range(blocks):
        poll_before(len(graph.kind))
        own, end_ids = clusters[cluster_ptr[k] : cluster_ptr[k + 1]], ends[end_ptr[k] : end_ptr[k + 1]]
        table_ids, table = np.unique(graph.table[end_ids], return_inverse=True)
        local = ClusterGraph(
            graph.cardinalities,
            *select(graph.cluster_ptr, graph.cluster_variables, own),
            *select(graph.table_ptr, graph.table_variables, table_ids),
            local_cluster[graph.cluster[end_ids]],
            table,
            graph.kind[end_ids],
            graph.operators,
        )
        iterated = loop[k][0] if loop[k] else Stage(_NONE, {}, {})
        subplans.append(Subplan(local, end_ids, table_ids, work[own], inward[k], iterated, outward[k], turns))
    return subplans


def _turns(bucket: np.ndarray, stage: np.ndarray, block_of: np.ndarray) -> Turns:
    first = np.flatnonzero(np.diff(bucket, prepend=-1))
    order = np.lexsort((block_of[first], stage[first]))
    holders = block_of[first[order]]
    starts = np.flatnonzero(np.diff(holders, prepend=-1))
    return Turns(order, np.argsort(order), np.append(starts, len(order)), holders[starts])


def _grouped(block_of: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each block's items, as pointers and items, and each item's number within its block."""
    ptr, items = positions(block_of, blocks)
    local = np.empty_like(items)
    local[items] = np.arange(len(items))
    return ptr, items, local - ptr[block_of]


def _transfers(graph: ClusterGraph, kinds: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of an edge end of one of these kinds and another end that reads what it writes."""
    writers, readers = [], []
    for kind in kinds:
        writer = np.full(len(graph.table_ptr), -1)
        writing = np.flatnonzero(graph.kind == kind)
        writer[graph.table[writing]] = writing
        writer = writer[graph.table]
        readers.append(np.flatnonzero((writer >= 0) & (graph.kind & (kind | QUERY | TOTAL) == 0)))
        writers.append(writer[readers[-1]])
    return np.concatenate(writers), np.concatenate(readers)


def _stages(
    plan: PropagationPlan,
    block_of: np.ndarray,
    blocks: int,
    sequence: np.ndarray,
    kinds: tuple[int, ...],
    local_cluster: np.ndarray,
    local_end: np.ndarray,
) -> tuple[list[list[Stage]], np.ndarray]:
    """Return each block's stages for a sequence of clusters, and each cluster's stage."""
    graph, groups = plan.graph, plan.groups
    poll_before(len(graph.kind))
    writers, readers = _transfers(graph, kinds) if len(sequence) else (_NONE, _NONE)
    sender, receiver = graph.cluster[writers], graph.cluster[readers]
    crossing = block_of[sender] != block_of[receiver]
    stage = np.zeros(len(block_of), np.int64)
    if FORWARD not in kinds:
        # What a cluster sends outward to another block goes before the work below it on its own.
        waits = np.isin(sender, sender[crossing]) if DOWN in kinds and plan.exact else crossing
        _number_stages(
            groups[sequence], *positions(groups[receiver], len(stage)), groups[sender], waits, stage
        )
        stage = stage[groups]
    staged: list[dict[int, Stage]] = [{} for _ in range(blocks)]
    for (k, s), at in _runs(block_of[sequence], stage[sequence]):
        staged[k][s] = Stage(local_cluster[sequence[at]], {}, {})
    writers, readers, sender, receiver = (array[crossing] for array in (writers, readers, sender, receiver))
    for (source, target, s), at in _runs(block_of[sender], block_of[receiver], stage[sender]):
        staged[source][s].sends[target] = local_end[writers[at]]
        staged[target].setdefault(s, Stage(_NONE, {}, {})).receives[source] = local_end[readers[at]]
    return [[stages[s] for s in sorted(stages)] for stages in staged], stage


def _runs(*keys: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each distinct combination of the keys with its ascending positions."""
    if len(keys[0]):
        combined = np.ravel_multi_index(keys, [key.max() + 1 for key in keys])
        order = np.argsort(combined, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(combined[order])) + 1):
            yield [int(key[at[0]]) for key in keys], at


@kernel
def _number_stages(
    sequence: np.ndarray,
    ptr: np.ndarray,
    needs: np.ndarray,
    sender: np.ndarray,
    crossing: np.ndarray,
    stage: np.ndarray,
) -> None:
    for c in sequence:
        for k in range(ptr[c], ptr[c + 1]):
            stage[c] = max(stage[c], stage[sender[needs[k]]] + crossing[needs[k]])
