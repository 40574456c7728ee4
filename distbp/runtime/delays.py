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
    a modelled clock on which every sweep takes one.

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

    def stall(self) -> float:
        return self._delays.stall_sweeps if self._stalls.random() < self._delays.stall_probability else 0.0

    def link(self) -> float:
        return 2 * self._delays.link_sweeps * self._links.random()
