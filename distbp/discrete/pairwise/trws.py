"""Reweighted min-sum on one block of a pairwise model, as a relaxation of the runtime.

With the default weights it is TRW-S: Kolmogorov, "Convergent tree-reweighted message passing for energy
minimization" (2006).
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distbp.discrete.pairwise import sweeps
from distbp.discrete.pairwise.incumbent import Incumbent
from distbp.discrete.pairwise.layout import LabelScratch, ModelPiece, aligned_zeros, lay_out, links
from distbp.discrete.pairwise.scales import Scales
from distbp.discrete.pairwise.terms import TABLE
from distbp.discrete.pairwise.warm_start import BOOSTED_SWEEPS, FINE_BOOST, boosted, first_messages
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.collectives import allreduce, exchange
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.schedules import iterate
from partitioners._core.interruption import LONG_ENTRIES, haltable, poll_before
from partitioners._core.lanes import lanes_for
from partitioners._core.segments import spans

# What an edge costs a sweep beside its labels, in units of one label.
EDGE_WORK = 16
# No message of use to the bound is this many times the energy.
_CAP = 100.0
# The share of its terms' sizes by which a sum can be off.
_ROUNDING = 4e-15


class TrwsSettings(NamedTuple):
    """What all blocks are told."""

    criteria: Criteria
    scales: Scales
    sweep: str
    damping: float
    paired: bool  # both messages of every edge are kept
    forest: bool  # no node has two later neighbours
    coarse_grid: tuple[int, ...] | None  # the grid's shape, if the run starts from coarser grids
    min_marginals: bool
    search_rounds: int | None  # None if another search follows
    row_length: int  # of saved messages; it divides every number of labels
    seed: int


class SavedLabels(NamedTuple):
    """A block's share of a snapshot. Backward messages are enough: a forward pass makes the others."""

    rows: np.ndarray | None  # where each edge's backward message begins in a snapshot, if they are saved
    messages: np.ndarray | None = None
    labels: np.ndarray | None = None
    bound: float = -math.inf


class BlockLabels(NamedTuple):
    nodes: np.ndarray
    labels: np.ndarray
    beliefs: np.ndarray | None
    energy: float
    bound: float
    reason: Reason
    iterations: int


def label_block(block: Block, payload: tuple[ModelPiece, TrwsSettings, SavedLabels]) -> Step[BlockLabels]:
    """The block program."""
    piece, settings, saved = payload
    method = TrwsBlock(block, piece, settings, saved)
    yield from method.resume()
    status = yield from iterate(block, method, settings.criteria)
    return (yield from method.finish(status))


class TrwsBlock:
    """An iteration is one sweep, and once the bound has settled, one round of local search too."""

    def __init__(self, block: Block, piece: ModelPiece, settings: TrwsSettings, saved: SavedLabels) -> None:
        self._block, self._piece, self._settings, self._saved = block, piece, settings, saved
        scales = settings.scales
        self._like = lanes_for(scales.fewest_labels, scales.dtype)
        poll_before(len(piece.edges))
        self._field = field = lay_out(piece, settings.paired, scales.penalty)
        poll_before(len(piece.edges))
        per_edge = EDGE_WORK + float(piece.label_counts.max()) ** (1 + (field.kind == TABLE))
        self._long = len(piece.edges) * per_edge > LONG_ENTRIES
        grid = settings.coarse_grid if saved.messages is None else None
        self._messages = first_messages(self._like, piece, field, grid, self._out_of_time, self._attempt)
        self._sweeping = boosted(field, FINE_BOOST) if grid else field
        self._scratch = LabelScratch.make(field, scales.dtype)
        self._bound_scratch = LabelScratch.make(field, np.float64)
        self._links = links(piece, field)
        self.neighbours = list(self._links)
        self._incumbent = Incumbent(
            block, self._like, field, self._scratch, self._links, settings.seed, self._attempt
        )
        self._history = GapHistory(scales, settings.criteria.target, settings.search_rounds, saved.bound)
        if settings.sweep == "parallel":
            self._next = aligned_zeros(len(self._messages), scales.dtype)
        if settings.sweep == "residual":
            self._key = np.full(len(piece.nodes), -np.inf)
            self._heap, self._place = np.arange(len(piece.nodes)), np.arange(len(piece.nodes))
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
        if self._settings.criteria.schedule == "async" and self._sweeps and self._out_of_time():
            # Every step of the last check would wait for a sweep.
            return False
        if self._sweeps == BOOSTED_SWEEPS:
            self._sweeping = self._field
        self._sweeps += 1
        change = self._update_messages()
        self._change = max(self._change, change)
        if self._history.searching:
            self._incumbent.explore(self._settings.scales.typical)
        return self._history.searching or not self._settings.paired or change > self._quiet

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self._messages[self._links[neighbour].sent]

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        link = self._links[neighbour]
        if self._settings.sweep == "residual":
            moved = np.maximum.reduceat(_distance(payload, self._messages[link.received]), link.received_ptr)
            sweeps.raise_priorities(self._heap, self._place, self._key, link.own, moved.astype(np.float64))
        self._messages[link.received] = payload

    def measure(self, block: Block) -> Step[int]:
        self._assessed = self._due
        if self._due:
            yield from self._assess()
        return 0

    def combine(self, first: int, second: int) -> int:
        return 0

    def judge(self, total: int) -> Measurement:
        history = self._history
        reason = None
        if history.last.bound == math.inf:
            reason = Reason.INFEASIBLE
        elif history.optimal and history.last.change <= self._quiet:
            reason = Reason.OPTIMAL
        elif history.stalled and self._settings.criteria.maxiter is None:
            reason = Reason.STALLED
        details = dict(zip(("energy", "lower_bound"), history.reported, strict=True))
        return Measurement(history.gap, False, reason=reason, details=details)

    def review(self, status: Status) -> None:
        criteria = self._settings.criteria
        coming = status.iteration + status.gap
        self._due = self._history.due(coming - criteria.start) or (
            criteria.maxiter is not None and coming >= criteria.maxiter
        )

    def snapshot(self) -> SavedArrays:
        piece, rows = self._piece, self._saved.rows
        arrays = {"labels": (piece.nodes, self._incumbent.labels.copy())}
        arrays["bound"] = np.zeros(1, np.intp), np.array(self._history.reported[1:])
        if rows is not None:
            owned = np.flatnonzero(piece.ends[:, 0] < len(piece.nodes))
            counts = piece.label_counts[piece.ends[owned, 0]] // self._settings.row_length
            arrays["messages"] = spans(rows[owned], counts), self._rows()[self._backward_rows(owned)]
        return arrays

    def finish(self, status: Status) -> Step[BlockLabels]:
        """Assess the last sweeps, if the run ended between assessments, and return the block's result."""
        if not self._assessed:
            yield from self._assess()
            if status.save:
                self._block.save(status.iteration, self.snapshot())
        beliefs = None
        if self._settings.min_marginals:
            beliefs = np.empty(len(self._piece.costs), self._messages.dtype)
            sweeps.beliefs(self._like, self._field, self._scratch, self._messages, beliefs)
        history, reason = self._history, status.reason
        assert reason
        if history.optimal or history.last.bound == math.inf:
            reason = Reason.OPTIMAL if history.optimal else Reason.INFEASIBLE
        labels = self._incumbent.labels
        return BlockLabels(self._piece.nodes, labels, beliefs, *history.reported, reason, status.iteration)

    def _attempt(self, otherwise: Any, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Run a haltable kernel that the answer can do without."""
        if not self._long:
            return haltable(kernel, *arguments, long=False)
        return self._block.control.attempt(otherwise, partial(haltable, kernel, *arguments, long=True))

    def _out_of_time(self) -> bool:
        return self._block.control.stop or self._block.control.deadline.remaining <= 0

    def _rows(self) -> np.ndarray:
        return self._messages[: self._field.message_ptr[-1]].reshape(-1, self._settings.row_length)

    def _backward_rows(self, edges: np.ndarray) -> np.ndarray:
        length, sizes = self._settings.row_length, self._piece.label_counts[self._piece.ends[edges, 0]]
        return spans(self._field.message_ptr[edges] // length, sizes // length)

    def _update_messages(self) -> float:
        settings, messages = self._settings, self._messages
        room = self._like, self._sweeping, self._scratch
        if settings.sweep == "residual":
            queue = self._heap, self._place, self._key
            return self._attempt(math.inf, sweeps.residual_pass, *room, messages, *queue, settings.damping)
        ordered_pass = partial(self._attempt, math.inf, sweeps.ordered_pass, *room, messages)
        if settings.sweep == "parallel":
            for link in self._links.values():
                self._next[link.received] = messages[link.received]
            self._messages = self._next
            self._next = messages
            return ordered_pass(self._messages, sweeps.BOTH, settings.damping)
        damping = settings.damping if settings.paired else sweeps.OVERWRITE
        ways = sweeps.FORWARD, sweeps.BACKWARD
        return max(ordered_pass(messages, towards, damping) for towards in ways)

    def _assess(self) -> Step[None]:
        """Enter the energy and the bound in the history. All blocks do so together."""
        change = self._change
        self._change = 0.0
        bound, lag = yield from self._lower_bound()
        energy = yield from self._incumbent.improve(self._messages, reverse=self._settings.forest)
        change = max(change, lag) if self._settings.min_marginals else 0.0
        mine = self._sweeps, energy, bound, change
        done, energy, bound, change = yield from allreduce(self._block, mine, _merged)
        # One block's share may be cut short, while another's rests on what that left unwritten.
        self._history.add(
            done // self._block.count, energy, -math.inf if math.isnan(bound) else bound, change
        )

    def _capped_messages(self) -> np.ndarray:
        """Return messages to make the bound from. Any will do, and huge ones would cost it its digits."""
        scales = self._settings.scales
        if not scales.steep:
            return self._messages
        cap = _CAP * (abs(self._history.last.energy) + scales.yardstick.terms * scales.fine)
        capped = aligned_zeros(len(self._messages), scales.dtype)
        return np.minimum(self._messages, np.float64(cap), out=capped)

    def _lower_bound(self) -> Step[tuple[float, float]]:
        """Return the block's share of the bound, and by how much its copies of messages are out of date."""
        piece, field = self._piece, self._field
        scratch = self._bound_scratch
        first, second = piece.ends[len(piece.across) :].T
        nodes = len(piece.nodes)
        opened = np.cumsum(np.bincount(first, minlength=nodes) - np.bincount(second, minlength=nodes))
        free = np.empty(opened.max(), np.int32)
        slot = np.empty(len(piece.edges), np.int32)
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


_WIDEST_GAP = 20
_GRACE = 16
# Over the later half of a run, each of these is progress: the gap falls to this share of what it was, or
# the energy or the bound moves by this share of the first gap.
_CLOSING, _ENERGY_GAIN, _BOUND_GAIN = 0.3, 0.01, 0.05
# The bound has settled once the later half of the run raised it by less than this share of the gap.
_SETTLED = 0.05
_INFEASIBLE_ROUNDS = 100


class Assessment(NamedTuple):
    iteration: int
    energy: float
    bound: float
    change: float

    @property
    def gap(self) -> float:
        return self.energy - self.bound if self.energy > self.bound else 0.0


class GapHistory:
    """Every block keeps the same one.

    Assessing the messages costs about two sweeps, so it is done at widening intervals. When the bound has
    settled short of the energy, more sweeps are useless and `searching` begins, for at least `rounds`.
    """

    def __init__(self, scales: Scales, rtol: float, rounds: int | None, bound: float) -> None:
        self._scales, self._rtol, self._rounds = scales, rtol, rounds
        self._entries: list[Assessment] = []
        self._first_gap = math.inf
        self._search_began: int | None = None
        if offset := scales.yardstick.offset:
            # A saved bound is a reported one, which adding the offset may have rounded up.
            bound = math.nextafter(bound, -math.inf) - offset
        self.last = Assessment(0, math.inf, bound, math.inf)
        self.stalled = False

    @property
    def searching(self) -> bool:
        return self._search_began is not None

    @property
    def gap(self) -> float:
        return self._scales.yardstick.gap(self.last.energy, self.last.bound)

    @property
    def optimal(self) -> bool:
        return self.last.energy < math.inf and self.gap <= self._rtol

    @property
    def reported(self) -> tuple[float, float]:
        """The energy and the bound in the caller's own costs."""
        offset = self._scales.yardstick.offset
        return self.last.energy + offset, self.last.bound + offset

    def due(self, iteration: int) -> bool:
        """Say whether to assess after this many iterations of the run."""
        last = self.last.iteration
        return not self._entries or iteration >= last + min(_WIDEST_GAP, max(1, last // 2))

    def add(self, iteration: int, energy: float, bound: float, change: float) -> None:
        """Take the figures of an assessment. `change` is that of the messages, where it matters, or 0."""
        if self._scales.integral and math.isfinite(bound):
            bound = math.ceil(bound - min(0.5, 1e-9 * max(1.0, abs(bound))))
        self.last = now = Assessment(
            iteration, energy, min(energy, max(self.last.bound, float(bound))), change
        )
        self._entries.append(now)
        # A first assignment can be absurdly bad, and must not make all later gains look small.
        self._first_gap = min(now.gap if self._first_gap == math.inf else self._first_gap, 200 * now.gap)
        if iteration < _GRACE:
            return
        then = self._entries[max(0, bisect_right(self._entries, (iteration // 2, math.inf)) - 1)]
        moving = (
            now.gap < _CLOSING * then.gap
            or then.energy - energy > _ENERGY_GAIN * self._first_gap
            or now.bound - then.bound > _BOUND_GAIN * self._first_gap
            or now.change < _CLOSING * then.change
        )
        rounds = 0 if self._rounds is None else max(self._rounds, _INFEASIBLE_ROUNDS * (energy == math.inf))
        if not self.searching and (now.bound - then.bound < _SETTLED * now.gap or (rounds and not moving)):
            self._search_began = iteration
        searched = 0 if self._search_began is None else iteration - self._search_began
        self.stalled = not moving and searched >= rounds
