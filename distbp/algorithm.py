"""Message-passing algorithms of the caller's own, on the same runtime as the built-in ones."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from distbp.errors import InputError, NotConvergedError
from distbp.results import Reason, RunResult
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.collectives import exchange
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run
from distbp.runtime.schedules import iterate
from distbp.runtime.session import Session
from partitioners.graph import PartitionError, adjacency

# Without `maxiter`, a run has stalled once its rate over `_GRACE` sweeps or more forecasts this many others.
_PATIENCE, _GRACE = 100_000, 1000
# The graph's copies and the routes; the messages themselves have a size that only the algorithm knows.
_BYTES_PER_EDGE = 120


class Subgraph(NamedTuple):
    """A block's nodes, and the edges that leave them, grouped by node.

    Edge e leads from ``nodes[source[e]]`` to the node ``target[e]``, which may lie in another block, and has
    the weight ``weight[e]``.
    """

    nodes: np.ndarray
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray


class Algorithm(ABC):
    """One block's share of an algorithm for `pass_messages`, which makes one instance for each block.

    Messages are arrays of floats with a row for each edge of `graph`. Row e of the outgoing ones travels
    along edge e, and row e of `incoming` is what came back along it. `data` holds the block's rows of the
    arrays that were passed to `pass_messages`.
    """

    def __init__(self, graph: Subgraph, *data: np.ndarray) -> None:
        self.graph = graph
        self.data = data

    def start(self) -> np.ndarray:
        """Return the first outgoing messages: by default, one zero an edge."""
        return np.zeros(len(self.graph.source))

    @abstractmethod
    def update(self, incoming: np.ndarray) -> np.ndarray:
        """Return the outgoing messages. They must depend on nothing that changes but `incoming`."""

    @abstractmethod
    def beliefs(self, incoming: np.ndarray) -> np.ndarray:
        """Return the answer, with a row for each of the block's nodes."""


@dataclass(frozen=True, repr=False, eq=False)
class Beliefs(RunResult):
    """What `pass_messages` returns.

    Attributes
    ----------
    values : numpy.ndarray
        The algorithm's beliefs, with a row for each node.
    residual : float
        The most that one more update would change a message behind `values`, over the largest message.
    """

    values: np.ndarray
    residual: float


def pass_messages(algorithm: type[Algorithm], graph: Any, *data: Any, **options: Any) -> Beliefs:
    """Update the messages of an `Algorithm` until they reach a fixed point.

    Parameters
    ----------
    algorithm : subclass of Algorithm
    graph : sparse matrix, array or networkx graph
        Nodes i and j trade messages if entry (i, j) or (j, i) is not zero. The diagonal is ignored.
    *data : array_like
        Arrays with a row for each node. Each block gets its own rows.
    **options
        Those of every solver, but for `sweep`: the order inside a block is up to `Algorithm.update`.

    Returns
    -------
    Beliefs

    Raises
    ------
    NotConvergedError
        If the messages diverged, stalled or ran out of budget. Its ``result`` holds the last beliefs.
    """
    settings = RunOptions.parse(options)
    settings.reject("sweep", because="to an algorithm of your own, which orders its own updates")
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise InputError(f"algorithm must be a subclass of distbp.Algorithm, not {algorithm!r}")
    with Run(settings) as run:
        edges = _both_ways(graph)
        arrays = [_per_node(values, edges.shape[0]) for values in data]
        run.require_memory(_BYTES_PER_EDGE * edges.nnz, "this graph", driver=True)
        run.resume(lambda: fingerprint(algorithm.__name__, edges.indptr, edges.indices, edges.data, *arrays))
        placement = settings.placement(nodes=edges.shape[0])
        shares = _shares(edges, settings.partition(edges, placement.blocks), placement.blocks)

        def inputs(k: int) -> _BlockInput:
            share, saved = shares[k], run.saved
            start = saved.iteration if saved else 0
            criteria = settings.criteria(start=start, patience=_PATIENCE, grace=_GRACE, spaced=True)
            messages = saved.arrays["messages"][share.ids] if saved else None
            rows = [values[share.graph.nodes] for values in arrays]
            return _BlockInput(algorithm, share, rows, messages, criteria, settings.damping or 0.0)

        with Session(settings, placement) as session:
            pieces, statuses = zip(*session.run(_relax, inputs, run), strict=True)
        order = np.argsort(np.concatenate([share.graph.nodes for share in shares]))
        status = statuses[0]
        result = run.result(
            Beliefs,
            status.reason,
            method=algorithm.__name__,
            iterations=status.iteration,
            values=np.concatenate(pieces)[order],
            residual=status.measurement.residual,
        )
    if result.converged or result.reason == Reason.INTERRUPTED:
        return result
    raise NotConvergedError(
        f"{result.method} ended as {result.reason!r} after {result.iterations:,} sweeps, with a residual of "
        f"{result.residual:.2g} against rtol={settings.rtol:g}. {result.reason.remedy}",
        result,
    )


class _Routes(NamedTuple):
    """A block's edges with their global `ids`, and by neighbouring block those that cross to it.

    `sent` lists them in the order of their ids, and `received` in that of the opposite edges' ids. Of the
    edges `inner`, which stay inside the block, `opposite` holds the opposite ones.
    """

    graph: Subgraph
    ids: np.ndarray
    inner: np.ndarray
    opposite: np.ndarray
    sent: dict[int, np.ndarray]
    received: dict[int, np.ndarray]


class _BlockInput(NamedTuple):
    algorithm: type[Algorithm]
    share: _Routes
    data: list[np.ndarray]
    messages: np.ndarray | None
    criteria: Criteria
    damping: float


def _both_ways(graph: Any) -> sp.csr_array:
    """Return the weights of the edges, with a stored zero for each opposite edge that is missing."""
    try:
        entries = sp.coo_array(adjacency(graph))
    except PartitionError as error:
        raise InputError(str(error)) from error
    kept = (entries.row != entries.col) & (entries.data != 0)
    i, j, weights = entries.row[kept], entries.col[kept], entries.data[kept]
    return sp.csr_array((np.r_[weights, np.zeros(len(i))], (np.r_[i, j], np.r_[j, i])), entries.shape)


def _per_node(values: Any, nodes: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape[:1] != (nodes,):
        raise InputError(f"data must have a row for each of the {nodes} nodes, but has shape {array.shape}")
    return array


def _shares(edges: sp.csr_array, owners: np.ndarray, blocks: int) -> list[_Routes]:
    numbered = sp.csr_array((np.arange(edges.nnz), edges.indices, edges.indptr), edges.shape)
    opposite_ids = numbered.tocsc().data
    members = np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=blocks).cumsum()[:-1])
    shares = []
    for k, nodes in enumerate(members):
        rows = numbered[nodes].tocoo()
        ids, homes = rows.data, owners[rows.col]
        inner, outer = np.flatnonzero(homes == k), np.flatnonzero(homes != k)
        sent = {int(q): outer[homes[outer] == q] for q in np.unique(homes[outer])}
        received = {q: at[np.argsort(opposite_ids[ids[at]])] for q, at in sent.items()}
        opposite = np.searchsorted(ids, opposite_ids[ids[inner]])
        graph = Subgraph(nodes, rows.row, rows.col, edges.data[ids])
        shares.append(_Routes(graph, ids, inner, opposite, sent, received))
    return shares


def _relax(block: Block, task: _BlockInput) -> Step[tuple[np.ndarray, Status]]:
    sweeps = _Sweeps(task)
    sweeps.incoming = yield from sweeps.delivered(block, sweeps.messages)
    status = yield from iterate(block, sweeps, task.criteria)
    beliefs = np.asarray(sweeps.algorithm.beliefs(sweeps.measured_incoming))
    if beliefs.shape[:1] != task.share.graph.nodes.shape:
        raise InputError(f"beliefs must return a row for each node of the block, not shape {beliefs.shape}")
    return beliefs, status


class _Sweeps:
    """An `Algorithm` as a `Relaxation`. Arrays of outgoing messages are replaced, and never written to."""

    incoming: np.ndarray
    measured_incoming: np.ndarray

    def __init__(self, task: _BlockInput) -> None:
        self._task = task
        self._share = task.share
        self._quiet = 0.0
        self.neighbours = list(task.share.sent)
        self.algorithm = task.algorithm(task.share.graph, *task.data)
        self.messages = np.array(self.algorithm.start() if task.messages is None else task.messages, float)
        if self.messages.shape[:1] != task.share.ids.shape:
            raise InputError(f"start must return a row for each edge, not shape {self.messages.shape}")
        self._measured = self.messages

    def delivered(self, block: Block, messages: np.ndarray) -> Step[np.ndarray]:
        """Return what arrives along each edge when all blocks send their `messages` together."""
        share, incoming = self._share, np.empty_like(messages)
        incoming[share.inner] = messages[share.opposite]
        arrived = yield from exchange(block, {q: messages[edges] for q, edges in share.sent.items()})
        for neighbour, payload in arrived.items():
            incoming[share.received[neighbour]] = payload
        return incoming

    def sweep(self) -> bool:
        new = self._updated(self.incoming)
        change = _largest_change(new, self.messages)
        if damping := self._task.damping:
            new = damping * self.messages + (1 - damping) * new
        self.messages = new
        self.incoming[self._share.inner] = new[self._share.opposite]
        return not change <= self._quiet

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self.messages[self._share.sent[neighbour]]

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        self.incoming[self._share.received[neighbour]] = payload

    def measure(self, block: Block) -> Step[np.ndarray]:
        self._measured = self.messages
        self.measured_incoming = yield from self.delivered(block, self._measured)
        new = self._updated(self.measured_incoming)
        largest = np.abs(new).max(initial=0.0, where=np.isfinite(new))
        return np.array([_largest_change(new, self._measured), largest])

    def combine(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(first, second)

    def judge(self, total: np.ndarray) -> Measurement:
        change, largest = total.tolist()
        residual = change / largest if largest else change and change * math.inf
        return Measurement(residual, residual <= self._task.criteria.target)

    def review(self, status: Status) -> None:
        self._quiet = status.total[1] * self._task.criteria.target / 2

    def snapshot(self) -> SavedArrays:
        return {"messages": (self._share.ids, self._measured)}

    def _updated(self, incoming: np.ndarray) -> np.ndarray:
        new = np.array(self.algorithm.update(incoming.copy()), float)
        if new.shape != incoming.shape:
            raise InputError(
                f"update must return the shape {incoming.shape} that it is given, not {new.shape}"
            )
        return new


def _largest_change(new: np.ndarray, old: np.ndarray) -> float:
    """An infinite message that stays so has not changed."""
    moved = new != old
    return float(np.abs(new[moved] - old[moved]).max(initial=0.0))
