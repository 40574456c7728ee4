"""A discrete graphical model: a product of non-negative tables, held in flat arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distbp.discrete.model.arguments import (
    Indices,
    declared,
    distinct_names,
    grouped_factors,
    integers,
    listed_factors,
    reals,
)
from distbp.discrete.model.factors import Factors, copy_spans
from distbp.discrete.model.names import Index, Names
from distbp.discrete.model.relevance import Families, find_families
from distbp.discrete.model.scopes import check_scopes, table_sizes
from distbp.discrete.model.tables import DENSE, NoisyOr, Parity, Tables
from distbp.errors import InputError
from partitioners._core.segments import lengths, pointers, select

Key = int | str

MAX_STATES = 1 << 24
# A structured factor is written out as a table only over so many variables.
_WIDEST_WRITTEN = 22
_MANY_ENTRIES, _SHARING = 1e6, 4


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Model:
    """A Bayesian or Markov network: p(x) is proportional to the product of its factors' tables.

    Parameters
    ----------
    variables
        A mapping from each name to its state names or its number of states; or, for unnamed variables,
        a sequence of numbers of states.
    factors
        Pairs of a scope (names or indices) and a table with one axis per scope variable, a `NoisyOr`
        or a `Parity`. An array that many factors share is stored once.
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
        Shared and structured tables are written out in full when these two are first read.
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
    tables: Tables
    names: tuple[str, ...] | None
    states: tuple[tuple[str, ...], ...] | None
    bayesian: bool
    # The energy is minus the log of the tables' product, times this.
    unit = 1.0
    # The log of a constant factor that the tables leave out.
    log_scale = 0.0

    def __init__(
        self,
        variables: Mapping[str, int | Sequence[Any]] | Sequence[int],
        factors: Iterable[tuple[Key | Sequence[Key], ArrayLike | NoisyOr | Parity]],
        *,
        bayesian: bool = False,
    ) -> None:
        self._set_variables(*declared(variables))
        self._set_factors(*listed_factors(factors, self.cardinalities, self.index, self.name), bayesian)

    @classmethod
    def from_arrays(
        cls,
        cardinalities: ArrayLike,
        groups: Iterable[tuple[ArrayLike, ArrayLike | NoisyOr | Parity]],
        *,
        names: Sequence[str] | None = None,
        states: Sequence[Sequence[str]] | None = None,
        bayesian: bool = False,
    ) -> "Model":
        """Build a model in bulk from groups of like factors, with no Python object per variable.

        A group is ``(scopes, tables)``: an ``m x k`` array of variable indices, and ``m`` tables of ``k``
        axes each, or one table, `NoisyOr` or `Parity` that all share.

        Examples
        --------
        >>> links = np.column_stack([np.arange(999), np.arange(1, 1000)])
        >>> Model.from_arrays(np.full(1000, 2), [(links, [[2, 1], [1, 2]])])
        Model(Markov, 1000 variables, 999 factors, 4 entries)
        """
        model = object.__new__(cls)
        model._set_variables(cardinalities, names, states)
        model._set_factors(*grouped_factors(groups, model.cardinalities), bayesian)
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
        ptr, members = integers(scope_ptr, "scope_ptr").ravel(), integers(scope_vars, "scopes").ravel()
        entries = reals(values, "values").flatten()
        table_ptr = pointers(table_sizes(model.cardinalities, ptr, members))
        if table_ptr[-1] != len(entries):
            raise InputError(f"the scopes need {table_ptr[-1]} table entries, but there are {len(entries)}")
        model._set_factors(ptr, members, Tables.dense(table_ptr, entries), bayesian, scopes_checked=True)
        return model

    @classmethod
    def from_tables(
        cls, cardinalities: Indices, scope_ptr: Indices, scope_vars: Indices, tables: Tables, bayesian: bool
    ) -> Self:
        """Return an unnamed model that takes these arrays as they are, unchecked."""
        model = object.__new__(cls)
        vars(model).update(cardinalities=cardinalities, names=None, states=None, bayesian=bayesian)
        vars(model).update(scope_ptr=scope_ptr, scope_vars=scope_vars, tables=tables)
        return model

    @cached_property
    def table_ptr(self) -> Indices:
        tables = self.tables
        sizes = lengths(tables.ptr)[tables.ids]
        for f in self._structured_factors:
            sizes[f] = 1 << self._written_width(f)
        return pointers(sizes)

    @cached_property
    def values(self) -> NDArray[np.float64]:
        tables, ptr = self.tables, self.table_ptr
        starts = tables.ptr[tables.ids]
        if not tables.structured and len(tables.values) == ptr[-1] and np.array_equal(starts, ptr[:-1]):
            return tables.values
        values = np.empty(ptr[-1])
        copy_spans(tables.values, starts, values, ptr, lengths(tables.ptr)[tables.ids])
        for f in self._structured_factors:
            values[ptr[f] : ptr[f + 1]] = self.table(f).ravel()
        return values

    @cached_property
    def families(self) -> Families:
        """What drops out unless it is observed or asked about."""
        return find_families(self.cardinalities, self.scope_ptr, self.scope_vars, self.tables, self.bayesian)

    @cached_property
    def written_entries(self) -> int:
        """The entries of all factors, if no table were shared. A structured one counts its parameters."""
        return int(lengths(self.tables.ptr)[self.tables.ids].sum())

    @property
    def compact(self) -> bool:
        """Whether so much is shared that writing out the tables would be a large part of any work."""
        return self.written_entries > max(_MANY_ENTRIES, _SHARING * len(self.tables.values))

    @property
    def has_zeros(self) -> bool:
        """Whether some assignment may be impossible."""
        return self.tables.structured or not self.tables.values.all()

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
        structure = self.tables.structure(factor)
        view = structure.table(self._written_width(factor)) if structure else self.tables.numbers(factor)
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
        if v not in self._state_names:
            names = self.states[v] if self.states else ()
            owner = f"variable {self.name(v)!r}"
            self._state_names[v] = Names(names, int(self.cardinalities[v]), owner, "state")
        return self._state_names[v].find(state)

    def energy(self, assignment: Mapping[Key, Key] | ArrayLike) -> float:
        """Return minus the log of the product of the tables, for a state of each variable.

        Examples
        --------
        >>> Model({"coin": ["head", "tail"]}, [("coin", [1, 0])]).energy({"coin": "tail"})
        inf
        """
        states, tables = self.indices(assignment), self.tables
        dense = np.flatnonzero(tables.kinds[tables.ids] == DENSE)
        scopes = select(self.scope_ptr, self.scope_vars, dense)
        factors = Factors(self.cardinalities, *scopes, tables.ptr[tables.ids[dense]], tables.values)
        structures = ((tables.structure(f), states[self.scope(f)]) for f in self._structured_factors)
        with np.errstate(divide="ignore"):
            logs = np.log([structure.entries(own) for structure, own in structures if structure])
        return 0.0 - float(self.in_units(factors.log_value(states) + logs.sum()))

    def check_observed(self, states: np.ndarray) -> None:
        """Refuse observations, a state or -1 for each variable on the last axis, that the tables blur."""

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
        states = integers(assignment, "the assignment")
        if states.shape != (self.n_variables,):
            raise InputError(f"the assignment must be {self.n_variables} states, not of shape {states.shape}")
        for v in np.flatnonzero((states < 0) | (states >= self.cardinalities))[:1]:
            last = self.cardinalities[v] - 1
            raise InputError(f"variable {self.name(v)!r} has the states 0 to {last}, not {states[v]}")
        return states

    def __repr__(self) -> str:
        kind = "Bayesian" if self.bayesian else "Markov"
        sizes = f"{self.n_variables} variables, {self.n_factors} factors, {len(self.tables.values)} entries"
        return f"Model({kind}, {sizes})"

    @cached_property
    def _variable_names(self) -> Names:
        return Names(self.names or (), self.n_variables, "the model", "variable")

    @cached_property
    def _state_names(self) -> dict[int, Names]:
        return {}

    def _set_variables(self, cardinalities: ArrayLike, names: Any, states: Any) -> None:
        counts = integers(cardinalities, "the numbers of states").ravel()
        if not len(counts):
            raise InputError("a model needs at least one variable")
        names = None if names is None else distinct_names(names, len(counts), "variable names")
        vars(self).update(cardinalities=counts, names=names, states=None)
        for v in np.flatnonzero((counts < 1) | (counts > MAX_STATES))[:1]:
            raise InputError(f"variable {self.name(v)!r} has {counts[v]} states; it needs 1 to {MAX_STATES}")
        if states is not None:
            if len(states) != len(counts):
                raise InputError(f"there are {len(counts)} variables but {len(states)} lists of state names")
            vars(self)["states"] = tuple(
                distinct_names(states[v], count, f"state names of {self.name(v)!r}")
                for v, count in enumerate(counts.tolist())
            )

    @property
    def _structured_factors(self) -> list[int]:
        return list(np.flatnonzero(self.tables.kinds[self.tables.ids]))

    def _written_width(self, factor: int) -> int:
        width = int(self.scope_ptr[factor + 1] - self.scope_ptr[factor])
        if width > _WIDEST_WRITTEN:
            raise InputError(
                f"factor {factor} is over {width} variables, too many to write out as a table, which this "
                f"needs; the limit is {_WIDEST_WRITTEN}"
            )
        return width

    def _set_factors(
        self, ptr: Indices, members: Indices, tables: Tables, bayesian: bool, scopes_checked: bool = False
    ) -> None:
        if not scopes_checked:
            check_scopes(self.n_variables, ptr, members)
        values = tables.values
        if len(values) and not (values.min() >= 0 and values.max() < np.inf):
            at = np.argmin((values >= 0) & (values < np.inf))
            f = np.argmax(tables.ids == np.searchsorted(tables.ptr, at, side="right") - 1)
            over = ", ".join(map(self.name, members[ptr[f] : ptr[f + 1]]))
            raise InputError(
                f"factor {f} over ({over}) holds {values[at]}; table entries must be finite and not negative"
            )
        vars(self).update(scope_ptr=ptr, scope_vars=members, tables=tables, bayesian=bool(bayesian))
