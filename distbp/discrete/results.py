"""The results of `marginals` and `most_probable`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from distbp.discrete.model.network import Key, Model
from distbp.errors import InputError
from distbp.results import RunResult
from partitioners._core.segments import pointers


@dataclass(frozen=True, repr=False, eq=False)
class Marginals(RunResult):
    """Each variable's distribution given the evidence: ``result["HR"]`` or ``result[3]``, in state order.

    Iterating gives the distributions in the model's order.

    Attributes
    ----------
    probabilities : ndarray
        All the distributions, one after another. A state has probability 0 only if it is impossible.
    exact : bool
        Whether the marginals and `log_z` are exact, up to rounding.
    converged : bool
        Whether the messages settled within ``rtol``. Settled messages on loops are still approximate.
    ibound : int or None
        The bound on a cluster's variables: the one that was given, or else the one that was chosen.
    iterations : int
        Those of the run that gave this answer. `history` covers every run of the call.
    residual : float
        The largest change of a normalised message in the last iteration.
    log_z : float
        The natural log of the partition function, which for a Bayesian network is that of the probability
        of the evidence.
    log_z_kind : str
        "exact", "Bethe estimate", "mini-bucket estimate" or "sampling estimate".
    log_z_bounds : (float, float)
        A lower and an upper bound on the true log Z. Both are certain, and they are equal if it is exact.
    marginal_change : float or None
        The most that a probability moved in the last refinement: with larger clusters, another condition,
        or twice the samples. It is 0 if they are exact, and None if there was only one answer.
    evidence_possible : bool or None
        True if some assignment of positive probability is known to agree with the evidence; None if the
        model has zeros and none was found. Evidence that is proved impossible raises instead.
    """

    probabilities: np.ndarray
    exact: bool
    ibound: int | None
    residual: float
    log_z: float
    log_z_kind: str
    log_z_bounds: tuple[float, float]
    marginal_change: float | None
    evidence_possible: bool | None
    _model: Model
    _joints: Mapping[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self._model

    @cached_property
    def _state_ptr(self) -> np.ndarray:
        return pointers(self._model.cardinalities)

    def __getitem__(self, variable: Key) -> np.ndarray:
        return self._at(self._model.index(variable))

    def _at(self, v: int) -> np.ndarray:
        return self.probabilities[self._state_ptr[v] : self._state_ptr[v + 1]]

    def __contains__(self, variable: Key) -> bool:
        try:
            self._model.index(variable)
        except InputError:
            return str(variable) in (self._model.names or ())
        return True

    def __len__(self) -> int:
        return self._model.n_variables

    def __iter__(self) -> Iterator[np.ndarray]:
        ptr = self._state_ptr.tolist()
        return (self.probabilities[a:b] for a, b in pairwise(ptr))

    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each variable's name and distribution."""
        return zip(map(self._model.name, range(len(self))), self, strict=True)

    def joint(self, *variables: Key) -> np.ndarray:
        """Return the joint distribution, with one axis per variable, of all or part of a ``joint=`` query."""
        wanted = [self._model.index(variable) for variable in variables]
        if len(set(wanted)) < len(wanted) or not wanted:
            raise InputError(f"a joint needs distinct variables, not {variables!r}")
        if len(wanted) == 1:
            return self._at(wanted[0])
        for scope, table in self._joints.items():
            if set(wanted) <= set(scope):
                return np.einsum(table, list(range(len(scope))), [scope.index(v) for v in wanted])
        raise InputError(f"that joint was not computed; ask for it with joint={list(variables)!r}")

    def selected(self, variables: Iterable[Key]) -> dict[str, Any]:
        """Return as plain data these variables' "marginals", by name and state, and any "joints"."""
        name, states = self._model.name, self._model.state_names
        chosen = map(self._model.index, variables)
        parts = {
            "marginals": {name(v): dict(zip(states(v), self._at(v).tolist(), strict=True)) for v in chosen},
            "joints": [
                {"variables": [*map(name, scope)], "probabilities": table.tolist()}
                for scope, table in self._joints.items()
            ],
        }
        return {key: part for key, part in parts.items() if part}

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return the fields as plain data; with `vectors`, also what `selected` gives for all variables."""
        return super().to_dict(vectors=False) | (
            self.selected(self._model.names or range(len(self))) if vectors else {}
        )


@dataclass(frozen=True, repr=False, eq=False)
class Labelling(RunResult):
    """The best assignment found. ``result[variable]`` is one variable's or node's label.

    Attributes
    ----------
    assignment : ndarray of int
        In the grid's shape, or else one state index per variable or node; -1 for one that is summed out.
    energy : float
        The assignment's total cost: minus the natural log of its unnormalised probability.
    query : tuple of int, or None
        The variables of a marginal MAP.
    estimated : bool
        Whether the sum over the others, and so `energy`, is an estimate.
    lower_bound : float
        No assignment has less energy.
    optimal : bool
        Whether the two meet within ``rtol``.
    min_marginals : ndarray or None
        On request, each label's belief above that of the node's best, with labels on the last axis.
    unique : bool or None
        With them, whether every node has a single best label.
    """

    assignment: np.ndarray
    energy: float
    lower_bound: float
    optimal: bool
    ibound: int | None = None
    min_marginals: np.ndarray | None = None
    unique: bool | None = None
    query: tuple[int, ...] | None = None
    estimated: bool = False
    _model: Any = None

    def __getitem__(self, variable: Any) -> int:
        state = int(self.assignment.reshape(-1)[self._model.index(variable)])
        if state < 0:
            raise InputError(f"{variable!r} was summed out; add it to the query")
        return state

    @property
    def states(self) -> dict[Any, Any]:
        """The name of each variable's state, by the variable's name; or each node's label."""
        model, states = self._model, self.assignment.reshape(-1).tolist()
        if isinstance(model, Model):
            return {model.name(v): model.state_names(v)[states[v]] for v in self.query or range(len(states))}
        points = np.ndindex(model.shape) if len(model.shape) > 1 else range(len(states))
        return dict(zip(model.nodes or points, states, strict=True))

    __iter__ = None
