"""Stalls and link delays, injected for tests and experiments."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from random import Random

from distbp.errors import InputError


@dataclass(frozen=True)
class Delays:
    """Seeded disturbances of a run, passed as the option ``delays``.

    Durations count in sweeps: on Ray, the processor time of the block's last sweep; in process, ticks of
    a modelled clock on which every sweep takes one. A step of the asynchronous multilevel method counts as
    the number of synchronous iterations whose arithmetic it does, for its duration and for its stalls.

    Parameters
    ----------
    stall_probability
        The chance that a block stalls after a sweep.
    stall_sweeps
        How long a stall lasts.
    link_sweeps
        The mean time a message takes. Each takes between none and twice that, so they overtake each other.
    seed
        Seeds one stream of stalls and one of link delays per block.

    Examples
    --------
    >>> Delays(stall_probability=0.2, stall_sweeps=10).link_sweeps
    0.0
    """

    stall_probability: float = 0.0
    stall_sweeps: float = 10.0
    link_sweeps: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{field.name} must be a number from 0 up, not {value!r}")
        if self.stall_probability > 1:
            raise InputError(f"stall_probability must be at most 1, not {self.stall_probability!r}")


class Disturbance:
    """One block's draws. Stalls have their own stream, so both schedules meet the same ones."""

    def __init__(self, delays: Delays, block: int) -> None:
        self._delays = delays
        self._stalls = Random(f"stall {delays.seed} {block}")
        self._links = Random(f"link {delays.seed} {block}")
        self._work = 0.0

    def stall(self, ticks: float = 1.0) -> float:
        """Return the stall after a sweep of so many `ticks`. There is a draw for each whole tick of work."""
        draws, self._work = divmod(self._work + ticks, 1.0)
        stalls = sum(self._stalls.random() < self._delays.stall_probability for _ in range(int(draws)))
        return stalls * self._delays.stall_sweeps

    def link(self) -> float:
        return 2 * self._delays.link_sweeps * self._links.random()
