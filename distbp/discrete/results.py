"""The results of `marginals` and `most_probable`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from distbp.discrete.model.names import Index
from distbp.discrete.model.network import Key, Model
from distbp.errors import InputError
from distbp.results import Reason, RunResult, plain
from distbp.runtime.run import Run
from partitioners._core.segments import pointers


@dataclass(frozen=True, repr=False, eq=False)
class Marginals(RunResult):
    """Each variable's distribution given the evidence: ``result["HR"]`` or ``result[3]``, in state order.

    Iterating gives the distributions in the model's order, or in that of the ``query``. With ``cases``,
    each distribution, `probabilities`, `log_z` and its bounds have a first axis of cases.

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
        model has zeros and none was found. Evidence that is proved impossible raises instead; among
        cases, it makes this False, that case's `log_z` minus infinity and its probabilities NaN.
    exact_variables : tuple of int
        If the result is not `exact`, the variables whose marginals are exact all the same.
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
    exact_variables: tuple[int, ...] = ()
    _query: np.ndarray | None = None
    _joints: Mapping[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self._model

    @property
    def variables(self) -> list[int]:
        """The indices of the variables that the result holds."""
        return [*map(Index, range(len(self)) if self._query is None else self._query.tolist())]

    @cached_property
    def _state_ptr(self) -> np.ndarray:
        counts = self._model.cardinalities
        return pointers(counts if self._query is None else counts[self._query])

    @cached_property
    def _places(self) -> dict[int, int]:
        return {v: at for at, v in enumerate(self.variables)}

    def __getitem__(self, variable: Key) -> np.ndarray:
        return self._at(self._model.index(variable))

    def _at(self, v: int) -> np.ndarray:
        at = v if self._query is None else self._places.get(v)
        if at is None:
            raise InputError(f"{self._model.name(v)!r} was not asked about; add it to the query")
        return self.probabilities[..., self._state_ptr[at] : self._state_ptr[at + 1]]

    def __contains__(self, variable: Key) -> bool:
        try:
            v = self._model.index(variable)
        except InputError:
            return str(variable) in (self._model.names or ()) and str(variable) in self
        return self._query is None or v in self._places

    def __len__(self) -> int:
        return len(self._state_ptr) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        ptr = self._state_ptr.tolist()
        return (self.probabilities[..., a:b] for a, b in pairwise(ptr))

    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each variable's name and distribution."""
        return zip(map(self._model.name, self.variables), self, strict=True)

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
            "marginals": {name(v): dict(zip(states(v), plain(self._at(v).T), strict=True)) for v in chosen},
            "joints": [
                {"variables": [*map(name, scope)], "probabilities": table.tolist()}
                for scope, table in self._joints.items()
            ],
        }
        return {key: part for key, part in parts.items() if part}

    def to_dict(self, vectors: bool = True) -> dict[str, Any]:
        """Return the fields as plain data; with `vectors`, also what `selected` gives for all variables."""
        fields = super().to_dict(vectors=False)
        if vectors and self.probabilities.ndim > 1:
            fields["log_z"] = plain(self.log_z)
        return fields | (self.selected(self.variables) if vectors else {})


def exact_marginals(
    run: Run, model: Model, query: np.ndarray | None, probabilities: np.ndarray, log_z: Any, **others: Any
) -> Marginals:
    """Report and return an exact result. Any `others` take the place of its fields."""
    fields = {
        "reason": Reason.EXACT,
        "method": "exact",
        "iterations": 1,
        "exact": True,
        "ibound": None,
        "residual": 0.0,
        "log_z_kind": "exact",
        "log_z_bounds": (log_z, log_z),
        "marginal_change": 0.0,
        "evidence_possible": True,
        **others,
    }
    run.report(fields["iterations"], fields["residual"], fields["reason"])
    return run.result(
        Marginals, probabilities=probabilities, log_z=log_z, _model=model, _query=query, **fields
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
