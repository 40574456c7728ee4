"""Cuts a plan into the parts that blocks run, with the tables that must cross between them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distbp.discrete.factors import select, transpose
from distbp.discrete.pacing import poll_before
from distbp.discrete.planning.plan import Plan
from distbp.discrete.tables.circuit import BACKWARD, DOWN, FORWARD, QUERY, TOTAL, UP, Wiring
from distbp.runtime.options import RunOptions
from partitioners._core.jit import kernel

_NONE = np.empty(0, np.int64)


class Stage(NamedTuple):
    """Clusters that a block can visit without waiting, then the ports it sends and receives, by block."""

    clusters: np.ndarray
    sends: dict[int, np.ndarray]
    receives: dict[int, np.ndarray]


class Part(NamedTuple):
    """One block's share of a plan, in its own numbering. `port_ids` and `table_ids` are the plan's."""

    wiring: Wiring
    port_ids: np.ndarray
    table_ids: np.ndarray
    visit_work: np.ndarray
    inward: list[Stage]
    loop: Stage
    outward: list[Stage]


def assign_blocks(
    plan: Plan, variables: np.ndarray, count: int, blocks: int, options: RunOptions
) -> np.ndarray:
    """Return each cluster's block. A given partition, of the `count` original variables, is followed by
    each cluster's first variable; `variables` holds their original indices.
    """
    from scipy import sparse

    wiring, size = plan.wiring, len(plan.visit_work)
    if not isinstance(options.partitioner, str):
        given = options.partition(sparse.csr_array((count, count)), blocks)
        return given[variables[wiring.cluster_variables[wiring.cluster_ptr[:-1]]]].astype(np.int64)
    writers, readers = _transfers(wiring, (UP, FORWARD) if plan.exact or len(plan.loop) else (UP, DOWN))
    ends = wiring.cluster[writers].astype(np.int32), wiring.cluster[readers].astype(np.int32)
    graph = sparse.csr_array((plan.table_sizes[wiring.table[writers]], ends), (size, size))
    weights = plan.visit_work.copy()
    # Clusters on loops are visited in every iteration, the others twice in all.
    weights[plan.loop] *= 10
    return options.partition(graph, blocks, node_weights=weights, edge_weights=True).astype(np.int64)


def whole(plan: Plan) -> Part:
    """Return the one part of a plan that is not cut."""
    wiring = plan.wiring
    inward, loop, outward = (Stage(clusters, {}, {}) for clusters in (plan.inward, plan.loop, plan.outward))
    ports, tables = np.arange(len(wiring.kind)), np.arange(len(wiring.table_ptr) - 1)
    return Part(wiring, ports, tables, plan.visit_work, [inward], loop, [outward])


def cut(plan: Plan, block_of: np.ndarray, blocks: int) -> list[Part]:
    """Return the part of each block, which may have no clusters."""
    wiring = plan.wiring
    cluster_ptr, clusters, local_cluster = _grouped(block_of, blocks)
    port_ptr, ports, local_port = _grouped(block_of[wiring.cluster], blocks)
    inward, loop, outward = (
        _stages(wiring, block_of, blocks, sequence, kinds, local_cluster, local_port)
        for sequence, kinds in (
            (plan.inward, (UP,)),
            (plan.loop, (FORWARD, BACKWARD)),
            (plan.outward, (DOWN,)),
        )
    )
    parts = []
    for k in range(blocks):
        poll_before(len(wiring.kind))
        own, port_ids = clusters[cluster_ptr[k] : cluster_ptr[k + 1]], ports[port_ptr[k] : port_ptr[k + 1]]
        table_ids, table = np.unique(wiring.table[port_ids], return_inverse=True)
        local = Wiring(
            wiring.cardinalities,
            *select(wiring.cluster_ptr, wiring.cluster_variables, own),
            *select(wiring.table_ptr, wiring.table_variables, table_ids),
            local_cluster[wiring.cluster[port_ids]],
            table,
            wiring.kind[port_ids],
        )
        iterated = loop[k][0] if loop[k] else Stage(_NONE, {}, {})
        parts.append(Part(local, port_ids, table_ids, plan.visit_work[own], inward[k], iterated, outward[k]))
    return parts


def _grouped(block_of: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each block's items, as pointers and items, and each item's number within its block."""
    ptr, items = transpose(np.arange(len(block_of) + 1), block_of, blocks)
    local = np.empty_like(items)
    local[items] = np.arange(len(items))
    return ptr, items, local - ptr[block_of]


def _transfers(wiring: Wiring, kinds: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of a port of one of these kinds and another port that reads what it writes."""
    writers, readers = [], []
    for kind in kinds:
        writer, writing = np.full(len(wiring.table_ptr), -1), np.flatnonzero(wiring.kind == kind)
        writer[wiring.table[writing]] = writing
        writer = writer[wiring.table]
        readers.append(np.flatnonzero((writer >= 0) & (wiring.kind & (kind | QUERY | TOTAL) == 0)))
        writers.append(writer[readers[-1]])
    return np.concatenate(writers), np.concatenate(readers)


def _stages(
    wiring: Wiring,
    block_of: np.ndarray,
    blocks: int,
    sequence: np.ndarray,
    kinds: tuple[int, ...],
    local_cluster: np.ndarray,
    local_port: np.ndarray,
) -> list[list[Stage]]:
    poll_before(len(wiring.kind))
    writers, readers = _transfers(wiring, kinds)
    sender, receiver = wiring.cluster[writers], wiring.cluster[readers]
    stage = np.zeros(len(block_of), np.int64)
    if FORWARD not in kinds:
        needs = transpose(np.arange(len(receiver) + 1), receiver, len(block_of))
        _number_stages(sequence, *needs, sender, block_of, stage)
    staged: list[dict[int, Stage]] = [{} for _ in range(blocks)]
    for (k, s), at in _runs(block_of[sequence], stage[sequence]):
        staged[k][s] = Stage(local_cluster[sequence[at]], {}, {})
    crossing = block_of[sender] != block_of[receiver]
    writers, readers, sender, receiver = (array[crossing] for array in (writers, readers, sender, receiver))
    for (source, target, s), at in _runs(block_of[sender], block_of[receiver], stage[sender]):
        staged[source][s].sends[target] = local_port[writers[at]]
        staged[target].setdefault(s, Stage(_NONE, {}, {})).receives[source] = local_port[readers[at]]
    return [[stages[s] for s in sorted(stages)] for stages in staged]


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
    block_of: np.ndarray,
    stage: np.ndarray,
) -> None:
    for c in sequence:
        for k in range(ptr[c], ptr[c + 1]):
            other = sender[needs[k]]
            stage[c] = max(stage[c], stage[other] + (block_of[other] != block_of[c]))
