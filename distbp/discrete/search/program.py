"""Walks side by side, one on each block, that cross their best assignments with those of the others."""

from typing import NamedTuple

import numpy as np

from distbp.discrete.search.costs import Network, Recoding
from distbp.discrete.search.standing import Standing
from distbp.discrete.search.walk import SLICE, Walk
from distbp.results import Reason
from distbp.runtime.block import Block, SavedArrays, Step
from distbp.runtime.coordinator import Criteria, Measurement, Status
from distbp.runtime.schedules import iterate


class WalkSettings(NamedTuple):
    """Each block walks from `states` and its `challengers`, and takes its work from `done` to `until`."""

    network: Network
    recoding: Recoding
    standing: Standing
    states: np.ndarray
    challengers: list[np.ndarray]
    criteria: Criteria
    done: float
    until: float
    seed: int


class Found(NamedTuple):
    """The best states of some blocks, their energy above the offset, and the most work that one has done."""

    excess: float
    states: np.ndarray
    work: float


def partners(block: Block) -> list[int]:
    """Return the blocks that this one trades with, through which news reaches all in a few steps."""
    strides = [sign << k for k in range(block.count.bit_length()) for sign in (1, -1)]
    return sorted({(block.index + stride) % block.count for stride in strides} - {block.index})


def walk_block(block: Block, settings: WalkSettings) -> Step[tuple[Found, int]]:
    """The block program. It returns what all blocks found, and the number of the last iteration."""
    status = yield from iterate(block, WalkingBlock(block, settings), settings.criteria)
    return status.total, status.iteration


class WalkingBlock:
    """An iteration is a slice of the walk."""

    def __init__(self, block: Block, settings: WalkSettings) -> None:
        self._control = block.control
        self._settings = settings
        seed = settings.seed, block.index, int(settings.done)
        self._walk = Walk(settings.network, settings.states, settings.standing.yardstick.step, seed)
        self._walk.work = settings.done
        self._steps = self._walk.steps(
            [each.copy() for each in settings.challengers], (settings.until - settings.done) / 8
        )
        self._best = Found(settings.network.energy(settings.states), settings.states, settings.done)
        self.neighbours = partners(block)

    def sweep(self) -> bool:
        until = min(self._walk.work + SLICE, self._settings.until)
        while self._walk.work < until and self._control.deadline.remaining > 0:
            next(self._steps)
        return True

    def outgoing(self, neighbour: int) -> np.ndarray:
        return self._walk.states.copy()

    def absorb(self, neighbour: int, payload: np.ndarray) -> None:
        self._walk.cross(payload.copy())

    def measure(self, block: Block) -> Step[Found]:
        yield from ()
        states = self._walk.states.copy()
        return self.combine(Found(self._settings.network.energy(states), states, self._walk.work), self._best)

    def combine(self, first: Found, second: Found) -> Found:
        better = first if first.excess <= second.excess else second
        return better._replace(work=max(first.work, second.work))

    def judge(self, total: Found) -> Measurement:
        standing = self._settings.standing.at(total.excess)
        reason = Reason.BUDGET if total.work >= self._settings.until else None
        reason = Reason.OPTIMAL if standing.optimal else reason
        return Measurement(standing.gap, False, reason=reason, details=standing.details)

    def review(self, status: Status) -> None:
        self._best = status.total

    def snapshot(self) -> SavedArrays:
        bound = self._settings.standing.at(self._best.excess).details["lower_bound"]
        labels = self._settings.recoding.assignment(self._best.states)
        return {"labels": (slice(None), labels), "bound": (slice(None), np.array([bound]))}
