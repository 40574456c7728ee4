"""Reweighted min-sum on one block of a pairwise model, as a relaxation of the runtime."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.factors import spans
from distbp.discrete.labelling import sweeps
from distbp.discrete.labelling.incumbent import Incumbent
from distbp.discrete.labelling.layout import Piece, Scratch, aligned_zeros, lay_out, links
from distbp.discrete.labelling.record import Record
from distbp.discrete.labelling.scales import Scales
from distbp.discrete.labelling.terms import TABLE
from distbp.discrete.labelling.warm_start import BOOSTED_SWEEPS, FINE_BOOST, boosted, first_messages
from distbp.discrete.pacing import LONG_ENTRIES, Patience, poll_before
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allreduce, exchange
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.schedules import iterate
from partitioners._core.lanes import lanes_for

# What an edge costs a sweep beside its labels, in units of one label.
EDGE_WORK = 16
# No message of use to the bound is this many times the energy.
_CAP = 100.0
# The share of its terms' sizes by which a sum can be off.
_ROUNDING = 4e-15


class Settings(NamedTuple):
    """What all blocks are told."""

    criteria: Criteria
    scales: Scales
    sweep: str
    damping: float
    paired: bool  # both messages of every edge are kept
    forest: bool  # no node has two later neighbours
    coarse_grid: tuple[int, ...] | None  # the grid's shape, if the run starts from coarser grids
    min_marginals: bool
    search_rounds: int
    row_length: int  # of saved messages; it divides every number of labels
    seed: int


class Saved(NamedTuple):
    """A block's share of a snapshot. Backward messages are enough: a forward pass makes the others."""

    rows: np.ndarray | None  # where each edge's backward message begins in a snapshot, if they are saved
    messages: np.ndarray | None = None
    labels: np.ndarray | None = None
    bound: float = -math.inf


class Outcome(NamedTuple):
    nodes: np.ndarray
    labels: np.ndarray
    beliefs: np.ndarray | None
    energy: float
    bound: float
    optimal: bool
    stop: Reason
    iterations: int


def label_block(block: Block, payload: tuple[Piece, Settings, Saved]) -> Step[Outcome]:
    """The block program."""
    piece, settings, saved = payload
    method = MinSum(block, piece, settings, saved)
    yield from method.resume()
    status = yield from iterate(block, method, settings.criteria)
    return (yield from method.finish(status))


class MinSum:
    """An iteration is one sweep, and once the bound has settled, one round of local search too."""

    def __init__(self, block: Block, piece: Piece, settings: Settings, saved: Saved) -> None:
        self._block, self._piece, self._settings, self._saved = block, piece, settings, saved
        scales = settings.scales
        self._like = scales.like
        poll_before(len(piece.edges))
        self._field = field = lay_out(piece, settings.paired, scales.penalty)
        poll_before(len(piece.edges))
        per_edge = EDGE_WORK + float(piece.label_counts.max()) ** (1 + (field.kind == TABLE))
        self._attempt = partial(Patience(block.control).attempt, len(piece.edges) * per_edge > LONG_ENTRIES)
        grid = settings.coarse_grid if saved.messages is None else None
        self._messages = first_messages(self._like, piece, field, grid, self._hurried, self._attempt)
        self._sweeping = boosted(field, FINE_BOOST) if grid else field
        self._scratch = Scratch.make(field, scales.dtype)
        self._links = links(piece, field)
        self.neighbours = list(self._links)
        self._incumbent = Incumbent(
            block, self._like, field, self._scratch, self._links, settings.seed, self._attempt
        )
        self._record = Record(scales, settings.criteria.target, settings.search_rounds, saved.bound)
        if settings.sweep == "parallel":
            self._next = aligned_zeros(len(self._messages), scales.dtype)
        if settings.sweep == "residual":
            self._priority = np.full(len(piece.nodes), np.inf)
            self._winners = np.zeros(2 * len(piece.nodes), np.int64)
        self._sweeps = 0
        self._due = True
        self._assessed = False
        self._change = 0.0  # the largest of a message since the last assessment, where it is measured
        self._quiet = max(settings.criteria.target, 8 * np.finfo(scales.dtype).eps) * scales.fine

    def resume(self) -> Step[None]:
        """Take up the snapshot, if there is one."""
        saved = self._saved
        if saved.labels is not None:
            yield from self._incumbent.resume(saved.labels)
        if saved.messages is not None:
            self._rows()[self._backward_rows(np.arange(len(self._piece.edges)))] = saved.messages
            self._saved = saved._replace(messages=None)

    def sweep(self) -> bool:
        if self._settings.criteria.schedule == "async" and self._sweeps and self._hurried():
            # Every step of the last check would wait for a sweep.
            return False
        if self._sweeps == BOOSTED_SWEEPS:
            self._sweeping = self._field
        self._sweeps += 1
        change = self._update_messages()
        self._change = max(self._change, change)
        if self._record.searching:
            self._incumbent.explore(self._settings.scales.typical)
        return self._record.searching or not self._settings.paired or change > self._quiet

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self._messages[self._links[neighbour].sent]

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        link = self._links[neighbour]
        if self._settings.sweep == "residual":
            moved = np.maximum.reduceat(_distance(payload, self._messages[link.received]), link.received_ptr)
            np.add.at(self._priority, link.own, moved)
        self._messages[link.received] = payload

    def measure(self, block: Block) -> Step[int]:
        self._assessed = self._due
        if self._due:
            yield from self._assess()
        return 0

    def combine(self, first: int, second: int) -> int:
        return 0

    def judge(self, total: int) -> Measurement:
        record = self._record
        stop = Reason.METHOD if record.last.bound == math.inf else None
        if record.stalled and self._settings.criteria.maxiter is None:
            stop = stop or Reason.STALLED
        converged = record.optimal and record.last.change <= self._quiet
        details = dict(zip(("energy", "lower_bound"), record.reported, strict=True))
        # The gap shrinks in steps, so it must not feed the coordinator's forecast.
        return Measurement(record.gap, converged, distance=2.0, reason=stop, details=details)

    def review(self, status: Status) -> None:
        criteria = self._settings.criteria
        coming = status.iteration + status.gap
        self._due = self._record.due(coming - criteria.start) or (
            criteria.maxiter is not None and coming >= criteria.maxiter
        )

    def snapshot(self) -> SavedArrays:
        piece, rows = self._piece, self._saved.rows
        arrays = {"labels": (piece.nodes, self._incumbent.labels.copy())}
        arrays["bound"] = np.zeros(1, np.intp), np.array(self._record.reported[1:])
        if rows is not None:
            owned = np.flatnonzero(piece.ends[:, 0] < len(piece.nodes))
            counts = piece.label_counts[piece.ends[owned, 0]] // self._settings.row_length
            arrays["messages"] = spans(rows[owned], counts), self._rows()[self._backward_rows(owned)]
        return arrays

    def finish(self, status: Status) -> Step[Outcome]:
        """Assess the last sweeps, if the run ended between assessments, and return the block's result."""
        if not self._assessed:
            yield from self._assess()
            if status.save:
                self._block.save(status.iteration, self.snapshot())
        beliefs = None
        if self._settings.min_marginals:
            beliefs = np.empty(len(self._piece.costs), self._messages.dtype)
            sweeps.beliefs(self._like, self._field, self._scratch, self._messages, beliefs)
        record, labels = self._record, self._incumbent.labels
        figures = *record.reported, record.optimal
        return Outcome(
            self._piece.nodes, labels, beliefs, *figures, status.reason or Reason.METHOD, status.iteration
        )

    def _hurried(self) -> bool:
        return self._block.control.stop or self._block.control.deadline.remaining <= 0

    def _rows(self) -> np.ndarray:
        return self._messages.reshape(-1, self._settings.row_length)

    def _backward_rows(self, edges: np.ndarray) -> np.ndarray:
        length, sizes = self._settings.row_length, self._piece.label_counts[self._piece.ends[edges, 0]]
        return spans(self._field.message_ptr[edges] // length, sizes // length)

    def _update_messages(self) -> float:
        settings, messages = self._settings, self._messages
        room = self._like, self._sweeping, self._scratch
        if settings.sweep == "residual":
            queue = self._priority, self._winners
            return self._attempt(math.inf, sweeps.residual_pass, *room, messages, *queue, settings.damping)
        ordered_pass = partial(self._attempt, math.inf, sweeps.ordered_pass, *room, messages)
        if settings.sweep == "parallel":
            for link in self._links.values():
                self._next[link.received] = messages[link.received]
            self._messages, self._next = self._next, messages
            return ordered_pass(self._messages, sweeps.BOTH, settings.damping)
        damping = settings.damping if settings.paired else sweeps.OVERWRITE
        ways = sweeps.FORWARD, sweeps.BACKWARD
        return max(ordered_pass(messages, towards, damping) for towards in ways)

    def _assess(self) -> Step[None]:
        """Enter the energy and the bound in the record. All blocks do so together."""
        change, self._change = self._change, 0.0
        bound, lag = yield from self._lower_bound()
        energy = yield from self._incumbent.improve(self._messages, reverse=self._settings.forest)
        change = max(change, lag) if self._settings.min_marginals else 0.0
        mine = self._sweeps, energy, bound, change
        done, energy, bound, change = yield from allreduce(self._block, mine, _merged)
        # One block's share may be cut short, while another's rests on what that left unwritten.
        self._record.add(done // self._block.count, energy, -math.inf if math.isnan(bound) else bound, change)

    def _capped_messages(self) -> np.ndarray:
        """Return messages to make the bound from. Any will do, and huge ones would cost it its digits."""
        scales = self._settings.scales
        if not scales.steep:
            return self._messages
        cap = _CAP * (abs(self._record.last.energy) + scales.yardstick.terms * scales.fine)
        capped = aligned_zeros(len(self._messages), scales.dtype)
        return np.minimum(self._messages, np.float64(cap), out=capped)

    def _lower_bound(self) -> Step[tuple[float, float]]:
        """Return the block's share of the bound, and by how much its copies of messages are out of date."""
        piece, field = self._piece, self._field
        scratch = Scratch.make(field, np.float64)
        first, second = piece.ends[len(piece.across) :].T
        nodes = len(piece.nodes)
        opened = np.cumsum(np.bincount(first, minlength=nodes) - np.bincount(second, minlength=nodes))
        free, slot = np.empty(opened.max(), np.int32), np.empty(len(piece.edges), np.int32)
        pool = aligned_zeros(len(free) * len(scratch.belief), np.float64)
        across = np.zeros(field.message_ptr[len(piece.across)])
        like = lanes_for(self._settings.scales.fewest_labels, np.float64)
        messages = self._capped_messages()
        bound = self._attempt(
            -math.inf, sweeps.lower_bound, like, field, scratch, messages, pool, free, slot, across
        )
        # Copied before the first yield, after which an `async` block sweeps on.
        used = {n: messages[link.received] for n, link in self._links.items()}
        outgoing = {n: (across[link.sent], messages[link.sent]) for n, link in self._links.items()}
        lag = 0.0
        for neighbour, (fresh, newest) in (yield from exchange(self._block, outgoing)).items():
            link, copy = self._links[neighbour], used[neighbour]
            excess = np.subtract(fresh, copy, out=np.full(len(copy), np.inf), where=copy < np.inf)
            terms = np.minimum.reduceat(excess, link.received_ptr)[link.later]
            bound += (terms * (1 - _ROUNDING * np.sign(terms))).sum()
            lag = max(lag, _distance(newest, copy).max())
        return float(bound), float(lag)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(np.subtract(first, second, out=np.zeros_like(first), where=first != second))


def _merged(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], max(first[3], second[3])
