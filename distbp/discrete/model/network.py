"""A discrete graphical model: a product of non-negative tables, held in flat arrays."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distbp.arrays import as_array
from distbp.discrete.model.factors import Factors
from distbp.discrete.model.names import Index, Names
from distbp.errors import InputError
from partitioners._core.segments import owners, pointers

Indices = NDArray[np.int64]
Key = int | str

MAX_STATES = 1 << 24
MAX_ENTRIES = 1 << 31


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Model:
    """A Bayesian or Markov network: p(x) is proportional to the product of its factors' tables.

    Parameters
    ----------
    variables
        A mapping from each name to its state names or its number of states; or, for unnamed variables,
        a sequence of numbers of states.
    factors
        Pairs of a scope (names or indices) and a table with one axis per scope variable.
    bayesian
        Marks each table as the distribution of its last scope variable given the others. Tables are
        used as given either way, and never renormalised.

    Attributes
    ----------
    cardinalities
        The number of states of each variable.
    scope_ptr, scope_vars
        Factor ``f`` is over ``scope_vars[scope_ptr[f]:scope_ptr[f + 1]]``, in no particular order.
    table_ptr, values
        Its table is ``values[table_ptr[f]:table_ptr[f + 1]]``, the last scope variable running fastest.
    names, states
        Tuples of variable names and of each variable's state names, or None.

    Examples
    --------
    >>> model = Model(
    ...     {"rain": ["no", "yes"], "grass": ["dry", "wet"]},
    ...     [(["rain"], [0.8, 0.2]), (["rain", "grass"], [[0.9, 0.1], [0.05, 0.95]])],
    ...     bayesian=True,
    ... )
    >>> model
    Model(Bayesian, 2 variables, 2 factors, 6 entries)
    >>> model.table(1)[model.state_index("rain", "yes")].tolist()
    [0.05, 0.95]
    """

    # The arrays are the model's own and are never written. They are not flagged read-only, because
    # Numba would compile every kernel a second time for them.
    cardinalities: Indices
    scope_ptr: Indices
    scope_vars: Indices
    table_ptr: Indices
    values: NDArray[np.float64]
    names: tuple[str, ...] | None
    states: tuple[tuple[str, ...], ...] | None
    bayesian: bool
    # The energy is minus the log of the tables' product, times this.
    unit = 1.0

    def __init__(
        self,
        variables: Mapping[str, int | Sequence[Any]] | Sequence[int],
        factors: Iterable[tuple[Key | Sequence[Key], ArrayLike]],
        *,
        bayesian: bool = False,
    ) -> None:
        self._set_variables(*_declared(variables))
        scopes = []
        tables = [np.empty(0)]
        for f, pair in enumerate(factors.items() if isinstance(factors, Mapping) else factors):
            keys, table = _scope_and_table(f, pair)
            scope = [self.index(key) for key in keys]
            array = _reals(table, f"the table of factor {f}")
            shape = self.cardinalities[scope].tolist()
            if list(array.shape) != shape:
                raise InputError(
                    f"factor {f} over ({', '.join(map(self.name, scope))}) needs a table of shape "
                    f"{tuple(shape)}, one axis per variable, but has {array.shape}"
                )
            scopes.append(scope)
            tables.append(array.ravel())
        flat = [v for scope in scopes for v in scope]
        self._set_factors(pointers([len(s) for s in scopes]), flat, np.concatenate(tables), bayesian)

    @classmethod
    def from_arrays(
        cls,
        cardinalities: ArrayLike,
        groups: Iterable[tuple[ArrayLike, ArrayLike]],
        *,
        names: Sequence[str] | None = None,
        states: Sequence[Sequence[str]] | None = None,
        bayesian: bool = False,
    ) -> "Model":
        """Build a model in bulk from groups of like factors, with no Python object per variable.

        A group is ``(scopes, tables)``: an ``m x k`` array of variable indices, and ``m`` tables of ``k``
        axes each, or one table that all share.

        Examples
        --------
        >>> links = np.column_stack([np.arange(999), np.arange(1, 1000)])
        >>> Model.from_arrays(np.full(1000, 2), [(links, [[2, 1], [1, 2]])])
        Model(Markov, 1000 variables, 999 factors, 3996 entries)
        """
        model = object.__new__(cls)
        model._set_variables(cardinalities, names, states)
        parts = [model._flattened(g, *group) for g, group in enumerate(groups)]
        empty = (np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        widths, scope_vars, values = map(np.concatenate, zip(empty, *parts, strict=True))
        model._set_factors(pointers(widths), scope_vars, values, bayesian)
        return model

    @classmethod
    def from_flat(
        cls,
        cardinalities: ArrayLike,
        scope_ptr: ArrayLike,
        scope_vars: ArrayLike,
        values: ArrayLike,
        *,
        names: Sequence[str] | None = None,
        states: Sequence[Sequence[str]] | None = None,
        bayesian: bool = False,
    ) -> "Model":
        """Build a model from copies of the flat arrays that `Model` describes under Attributes.

        Examples
        --------
        >>> Model.from_flat([2, 3], [0, 2], [1, 0], np.ones(6)).table(0).shape
        (3, 2)
        """
        model = object.__new__(cls)
        model._set_variables(cardinalities, names, states)
        model._set_factors(scope_ptr, scope_vars, _reals(values, "values").flatten(), bayesian)
        return model

    @property
    def n_variables(self) -> int:
        return len(self.cardinalities)

    @property
    def n_factors(self) -> int:
        return len(self.scope_ptr) - 1

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        """The flat arrays, as `from_flat` takes them."""
        return self.cardinalities, self.scope_ptr, self.scope_vars, self.values

    def scope(self, factor: int) -> Indices:
        """Return the variables of a factor, in the order of its table's axes."""
        factor = range(self.n_factors)[factor]
        return self.scope_vars[self.scope_ptr[factor] : self.scope_ptr[factor + 1]].copy()

    def table(self, factor: int) -> NDArray[np.float64]:
        """Return a read-only view of a factor's table, with one axis per scope variable."""
        factor = range(self.n_factors)[factor]
        view = self.values[self.table_ptr[factor] : self.table_ptr[factor + 1]]
        view.flags.writeable = False
        return view.reshape(self.cardinalities[self.scope(factor)])

    def name(self, variable: int) -> str:
        """Return a variable's name, which for an unnamed variable is its index."""
        return self.names[variable] if self.names else str(variable)

    def state_names(self, variable: Key) -> tuple[str, ...]:
        """Return a variable's state names, or else their indices. As in `name`, a number is an index."""
        v = self.index(variable if isinstance(variable, str) else Index(variable))
        return self.states[v] if self.states else tuple(map(str, range(self.cardinalities[v])))

    def index(self, variable: Key) -> int:
        """Return the `Index` of a variable given by name or by index.

        A number that is one variable's name and another's index is refused.
        """
        return self._variable_names.find(variable)

    def state_index(self, variable: Key, state: Key) -> int:
        """Return the `Index` of a variable's state, each given as for `index`."""
        v = self.index(variable)
        names = self.states[v] if self.states else ()
        count = int(self.cardinalities[v])
        return Names(names, count, f"variable {self.name(v)!r}", "state").find(state)

    def energy(self, assignment: Mapping[Key, Key] | ArrayLike) -> float:
        """Return minus the log of the product of the tables, for a state of each variable.

        Examples
        --------
        >>> Model({"coin": ["head", "tail"]}, [("coin", [1, 0])]).energy({"coin": "tail"})
        inf
        """
        factors = Factors(self.cardinalities, self.scope_ptr, self.scope_vars, self.table_ptr, self.values)
        return 0.0 - float(self.in_units(factors.log_value(self.indices(assignment))))

    def require_probabilities(self, purpose: str) -> None:
        """Refuse a model whose tables are on another scale than its energy."""
        if self.unit != 1:
            raise InputError(
                f"this model's costs are too large for {purpose}; divide them by {self.unit:.0f}"
            )

    def in_units(self, logs: Any) -> Any:
        """Return logs of table entries, or sums of them, in the units of the energy."""
        return logs

    def indices(self, assignment: Mapping[Key, Key] | ArrayLike) -> Indices:
        """Return the state indices of an assignment: a mapping of every variable, or indices in order."""
        if isinstance(assignment, Mapping):
            states = np.full(self.n_variables, -1)
            for variable, state in assignment.items():
                states[self.index(variable)] = self.state_index(variable, state)
            for v in np.flatnonzero(states < 0)[:1]:
                raise InputError(f"the assignment gives no state of {self.name(v)!r}")
            return states
        states = _integers(assignment, "the assignment")
        if states.shape != (self.n_variables,):
            raise InputError(f"the assignment must be {self.n_variables} states, not of shape {states.shape}")
        for v in np.flatnonzero((states < 0) | (states >= self.cardinalities))[:1]:
            last = self.cardinalities[v] - 1
            raise InputError(f"variable {self.name(v)!r} has the states 0 to {last}, not {states[v]}")
        return states

    def __repr__(self) -> str:
        kind = "Bayesian" if self.bayesian else "Markov"
        sizes = f"{self.n_variables} variables, {self.n_factors} factors, {len(self.values)} entries"
        return f"Model({kind}, {sizes})"

    @cached_property
    def _variable_names(self) -> Names:
        return Names(self.names or (), self.n_variables, "the model", "variable")

    def _set_variables(self, cardinalities: ArrayLike, names: Any, states: Any) -> None:
        counts = _integers(cardinalities, "the numbers of states").ravel()
        if not len(counts):
            raise InputError("a model needs at least one variable")
        names = None if names is None else _distinct(names, len(counts), "variable names")
        vars(self).update(cardinalities=counts, names=names, states=None)
        for v in np.flatnonzero((counts < 1) | (counts > MAX_STATES))[:1]:
            raise InputError(f"variable {self.name(v)!r} has {counts[v]} states; it needs 1 to {MAX_STATES}")
        if states is not None:
            if len(states) != len(counts):
                raise InputError(f"there are {len(counts)} variables but {len(states)} lists of state names")
            vars(self)["states"] = tuple(
                _distinct(states[v], count, f"state names of {self.name(v)!r}")
                for v, count in enumerate(counts.tolist())
            )

    def _set_factors(self, ptr: ArrayLike, members: ArrayLike, values: Any, bayesian: bool) -> None:
        scope_ptr, scope_vars = _integers(ptr, "scope_ptr").ravel(), _integers(members, "scopes").ravel()
        table_ptr = pointers(table_sizes(self.cardinalities, scope_ptr, scope_vars))
        if table_ptr[-1] != len(values):
            raise InputError(f"the scopes need {table_ptr[-1]} table entries, but there are {len(values)}")
        if len(values) and not (values.min() >= 0 and values.max() < np.inf):
            at = np.argmin((values >= 0) & (values < np.inf))
            f = np.searchsorted(table_ptr, at, side="right") - 1
            over = ", ".join(map(self.name, scope_vars[scope_ptr[f] : scope_ptr[f + 1]]))
            raise InputError(
                f"factor {f} over ({over}) holds {values[at]}; table entries must be finite and not negative"
            )
        vars(self).update(scope_ptr=scope_ptr, scope_vars=scope_vars, table_ptr=table_ptr, values=values)
        vars(self)["bayesian"] = bool(bayesian)

    def _flattened(self, group: int, scopes: ArrayLike, tables: ArrayLike) -> tuple[Any, Any, Any]:
        members = _integers(scopes, "scopes")
        array = _reals(tables, f"the tables of group {group}")
        members = members[:, None] if members.ndim == 1 else members
        if members.ndim != 2:
            raise InputError(
                f"the scopes of group {group} need one row per factor, not shape {members.shape}"
            )
        count, width = members.shape
        if array.ndim != width and (array.ndim != width + 1 or len(array) != count):
            raise InputError(
                f"group {group} needs {count} tables of {width} axes, or a shared one, not {array.shape}"
            )
        shape = array.shape[array.ndim - width :]
        # An index out of range is reported with the scopes, once they are all known.
        wanted = self.cardinalities.take(members, mode="clip")
        for f in np.flatnonzero((wanted != shape).any(axis=1))[:1]:
            raise InputError(
                f"factor {f} of group {group} needs a table of shape {tuple(wanted[f].tolist())}, not {shape}"
            )
        return np.full(count, width), members.ravel(), np.broadcast_to(array, (count, *shape)).ravel()


class ScopeError(InputError):
    """A factor's scope is wrong. Readers use `factor` to add the line."""

    def __init__(self, factor: Any, fault: str = "") -> None:
        super().__init__(f"factor {factor} {fault}" if fault else factor)
        self.factor = factor


def table_sizes(cardinalities: Indices, scope_ptr: Indices, scope_vars: Indices) -> Indices:
    """Check the scopes and return the number of entries of each factor's table."""
    widths = np.diff(scope_ptr)
    n = len(cardinalities)
    if not len(scope_ptr) or scope_ptr[0] != 0 or scope_ptr[-1] != len(scope_vars) or (widths < 0).any():
        raise InputError("scope_ptr must rise from 0 to the length of scope_vars")
    owner = owners(scope_ptr)
    for at in np.flatnonzero((scope_vars < 0) | (scope_vars >= n))[:1]:
        raise ScopeError(owner[at], f"names variable {scope_vars[at]}, but the variables are 0 to {n - 1}")
    pairs = np.sort(owner * n + scope_vars)
    for pair in pairs[1:][pairs[1:] == pairs[:-1]][:1]:
        raise ScopeError(pair // n, f"names variable {pair % n} twice")
    # In floats, so that an absurd scope cannot wrap around to a small size.
    sizes = np.ones(len(widths))
    with np.errstate(over="ignore"):
        sizes[widths > 0] = np.multiply.reduceat(cardinalities[scope_vars] * 1.0, scope_ptr[:-1][widths > 0])
    for f in np.flatnonzero(sizes > MAX_ENTRIES)[:1]:
        raise ScopeError(f, f"would have {sizes[f]:.3g} entries; the limit is {MAX_ENTRIES}")
    return sizes.astype(np.int64)


def _declared(variables: Any) -> tuple[Any, Any, Any]:
    if not isinstance(variables, Mapping):
        return variables, None, None
    for name, states in variables.items():
        if isinstance(states, str) or not isinstance(states, int | np.integer | Sequence | np.ndarray):
            raise InputError(f"variable {name!r} needs a list of state names or a number of states")
    counts = [s if isinstance(s, int | np.integer) else len(s) for s in variables.values()]
    if all(isinstance(s, int | np.integer) for s in variables.values()):
        return counts, list(variables), None
    states = [range(s) if isinstance(s, int | np.integer) else s for s in variables.values()]
    return counts, list(variables), states


def _scope_and_table(factor: int, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"factor {factor} must be a pair of a scope and a table")
    keys = [pair[0]] if isinstance(pair[0], str | int | np.integer) else pair[0]
    if not isinstance(keys, Sequence | np.ndarray):
        raise InputError(f"the scope of factor {factor} must be a list, in the order of its table's axes")
    return keys, pair[1]


def _distinct(names: Iterable[Any], count: int, what: str) -> tuple[str, ...]:
    texts = tuple(map(str, names))
    if len(texts) != count:
        raise InputError(f"expected {count} {what}, found {len(texts)}")
    if len(set(texts)) != count:
        raise InputError(f"{Counter(texts).most_common(1)[0][0]!r} occurs twice among the {what}")
    return texts


def _integers(given: ArrayLike, what: str) -> Indices:
    return as_array(given, what, "iu").astype(np.int64)


def _reals(given: ArrayLike, what: str) -> NDArray[np.float64]:
    return as_array(given, what).astype(np.float64, copy=False)
