"""What BIF and XMLBIF share: named variables, and one conditional table for each."""

import graphlib
import math
import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Model
from distbp.errors import InputError, suggestion
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, quoted
from distbp.formats.numbers import not_a_number, spelled, to_floats
from partitioners._core.segments import pointers

_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass
class DraftNetwork:
    """A Bayesian network as a reader finds it. Each method takes the line to blame."""

    path: PathLike
    states: dict[str, list[str]] = field(default_factory=dict)
    _declared_at: dict[str, int] = field(default_factory=dict)
    _families: dict[str, tuple[list[str], NDArray[np.float64], int]] = field(default_factory=dict)

    def fault(self, line: int, cause: str) -> InputError:
        return fault(self.path, line, cause)

    def declare(self, line: int, name: str, states: list[str]) -> None:
        if name in self.states:
            raise self.fault(line, f"{name!r} was already declared on line {self._declared_at[name]}")
        if not name or not states or not all(states):
            raise self.fault(line, "a variable needs a name and at least one state, each with a name")
        if len(set(states)) < len(states):
            raise self.fault(line, f"two states of {name!r} have the same name")
        if _UNDECODED.search("".join([name, *states])):
            raise self.fault(line, "a name here is not UTF-8; save the file in that encoding")
        self.states[name], self._declared_at[name] = states, line

    def shape(self, line: int, child: str, parents: list[str]) -> list[int]:
        """Check a family, and return its table's shape: the parents' axes, then the child's."""
        for name in (*parents, child):
            if name not in self.states:
                raise self.fault(line, f"{quoted(name)} is not declared.{suggestion(name, self.states)}")
        if child in self._families:
            raise self.fault(line, f"{child!r} already has a table, on line {self._families[child][2]}")
        if len({child, *parents}) <= len(parents):
            raise self.fault(line, f"the table of {child!r} names a variable twice")
        return [len(self.states[name]) for name in (*parents, child)]

    def probabilities(self, line: int, text: str, child: str, shape: list[int]) -> NDArray[np.float64]:
        """Return the numbers in `text`, which starts on `line` and must fill `shape`."""
        data = text.replace(",", " ").encode(errors="replace")
        values = to_floats(spelled(data))
        if len(values) and not (values.min() >= 0 and values.max() < np.inf):
            at = np.argmin((values >= 0) & (values < np.inf))
            k, word = [(k, word) for k, row in enumerate(data.split(b"\n")) for word in row.split()][at]
            cause = f"{values[at]} is negative" if values[at] < 0 else not_a_number(word.decode())
            raise self.fault(line + k, cause)
        if len(values) != math.prod(shape):
            raise self.fault(line, f"expected {math.prod(shape)} values for {child!r}, found {len(values)}")
        return values

    def define(self, line: int, child: str, parents: list[str], table: NDArray[np.float64]) -> None:
        self._families[child] = parents, table.ravel(), line

    def model(self) -> Model:
        if not self.states:
            raise InputError(f"{self.path} declares no variable")
        for name, line in self._declared_at.items():
            if name not in self._families:
                raise self.fault(line, f"{name!r} has no table of probabilities; is the file cut short?")
        try:
            graphlib.TopologicalSorter({name: self._families[name][0] for name in self.states}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            cause = f"the parents form a cycle: {' -> '.join(map(repr, cycle[:10]))}"
            raise self.fault(self._families[cycle[0]][2], cause) from None
        index = {name: v for v, name in enumerate(self.states)}
        scopes = [[*self._families[name][0], name] for name in index]
        return Model.from_flat(
            [len(states) for states in self.states.values()],
            pointers([len(scope) for scope in scopes]),
            [index[name] for scope in scopes for name in scope],
            np.concatenate([self._families[name][1] for name in index]),
            names=list(index),
            states=list(self.states.values()),
            bayesian=True,
        )
