"""The part of a model that a question needs, with its structured factors unfolded into small tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.network import Model
from distbp.discrete.model.relevance import add_ancestors
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.model.tables import DENSE, NOISY_OR, PARITY, Parity, Tables
from partitioners._core.segments import lengths, owners, pointers, select, spans

# For a maximum, a noisy-OR over at most this many variables becomes one table.
_WIDEST_TABLE = 12


class _Group(NamedTuple):
    arities: np.ndarray
    scopes: np.ndarray
    tables: Tables


class Part:
    """A model without what cannot affect the `wanted` variables or the probability of the evidence.

    With None for `wanted`, all is kept. A structured factor becomes a chain that takes in one parent at a
    time, through hidden binary variables.

    Attributes
    ----------
    model, evidence
        The part, whose tables are all dense, and the evidence in its numbering.
    variables : ndarray
        The original index of each variable, or -1 for a hidden one.
    hosts : ndarray
        The same, but a hidden variable has the original one next to it.
    numbers : ndarray
        Each original variable's number here, or -1.
    noisy : bool
        Whether the others leave hidden variables undecided, so that even a maximum must sum over them.
    """

    def __init__(
        self, model: Model, evidence: Evidence, wanted: np.ndarray | None = None, maximizes: bool = False
    ) -> None:
        count = model.n_variables
        self.model, self.evidence, self.noisy = model, evidence, False
        self.variables = self.hosts = self.numbers = np.arange(count)
        needed, kept = relevant(model, evidence, wanted)
        if needed.all() and not model.tables.structured:
            return
        groups, chained = _unchained(model, evidence, np.flatnonzero(kept), maximizes)
        chains = _Chains(model, chained)
        groups += chains.groups()
        self.noisy = bool((model.tables.kinds[model.tables.ids[chained]] == NOISY_OR).any())
        # In this numbering the chains advance side by side, which an elimination can simply follow.
        hosts = np.concatenate([chains.hosts, np.flatnonzero(needed)])
        order = np.argsort(chains.rank[hosts], kind="stable")
        old = np.concatenate([count + np.arange(len(chains.hosts)), np.flatnonzero(needed)])[order]
        numbers = np.full(count + len(chains.hosts), -1)
        numbers[old] = np.arange(len(old))
        self.hosts, self.numbers = hosts[order], numbers[:count]
        self.variables = np.where(old < count, old, -1)
        self.model = Model.from_tables(
            np.where(old < count, model.cardinalities[self.hosts], 2),
            pointers(np.concatenate([group.arities for group in groups])),
            numbers[np.concatenate([group.scopes for group in groups])],
            Tables.joined([group.tables for group in groups]),
            model.bayesian,
        )
        self.evidence = self.translated(evidence)

    def translated(self, evidence: Evidence) -> Evidence:
        """Return evidence on variables that are kept, in the numbering here."""
        soft = {int(self.numbers[v]): weights for v, weights in evidence.soft.items()}
        return Evidence(self.spread(evidence.observed), soft)

    def spread(self, states: np.ndarray) -> np.ndarray:
        """Return states of the original variables, on the last axis, for those here: -1 if hidden."""
        return np.where(self.variables < 0, -1, states.take(self.hosts, axis=-1))

    def states(self, variables: np.ndarray) -> np.ndarray:
        """Return the positions, among all the states here, of those of some original variables."""
        counts, numbers = self.model.cardinalities, self.numbers[variables]
        return spans(pointers(counts)[numbers], counts[numbers])

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Make a proof of impossibility name the original variable."""
        try:
            yield
        except Impossible as proof:
            v = -1 if proof.variable is None else int(self.variables[proof.variable])
            raise Impossible(v if v >= 0 else None) from None


def relevant(model: Model, evidence: Evidence, wanted: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Say which variables and which factors can affect the `wanted` variables, or log Z."""
    kept = np.ones(model.n_factors, np.bool_)
    if wanted is None:
        return np.ones(model.n_variables, np.bool_), kept
    families = model.families
    needed = families.anchored | (evidence.observed >= 0)
    needed[wanted] = needed[list(evidence.soft)] = True
    if not needed.any():
        # A model needs a variable, and the last family is that of a root.
        needed[model.scope(families.factors[-1])] = True
    add_ancestors(families.factors, model.scope_ptr, model.scope_vars, needed, kept)
    return needed, kept


def _group(columns: list[np.ndarray], tables: np.ndarray) -> _Group:
    count, width = len(columns[0]), len(columns)
    return _Group(
        np.full(count, width), np.stack(columns, 1).ravel(), Tables.of(tables.reshape(-1, 2**width), count)
    )


def _unchained(
    model: Model, evidence: Evidence, factors: np.ndarray, maximizes: bool
) -> tuple[list[_Group], np.ndarray]:
    """Return the factors that need no chain, as tables, and the numbers of the others."""
    tables = model.tables
    dense = tables.kinds[tables.ids[factors]] == DENSE
    ptr, scopes = select(model.scope_ptr, model.scope_vars, factors[dense])
    groups = [_Group(lengths(ptr), scopes, tables.selected(factors[dense]))]
    factors = factors[~dense]
    noisy = tables.kinds[tables.ids[factors]] == NOISY_OR
    # A child that is off says of each parent separately that it failed.
    off = noisy & (evidence.observed[model.scope_vars[model.scope_ptr[factors + 1] - 1]] == 0)
    ptr, scopes = select(model.scope_ptr, model.scope_vars, factors[off])
    failure = 1 - select(tables.ptr, tables.values, tables.ids[factors[off]])[1]
    rows = np.stack([np.ones_like(failure), failure], 1)
    rows[ptr[1:] - 1] = failure[ptr[1:] - 1, None] * [1, 0]
    groups.append(_group([scopes], rows))
    widths = lengths(model.scope_ptr)[factors]
    small = ~off & ((widths == 1) | (noisy & maximizes & (widths <= _WIDEST_TABLE)))
    groups += [_group([*model.scope(f)[:, None]], model.table(f)) for f in factors[small]]
    return groups, factors[~(off | small)]


class _Chains:
    """The links of structured factors. A link joins what the earlier parents gave, a parent, and the result.

    `rank` orders the model's variables: the parents of one chain, those of several, and then the rest.
    Hidden variable k is numbered after the model's, and enters the link of the parent `hosts[k]`.
    """

    def __init__(self, model: Model, factors: np.ndarray) -> None:
        count, tables = model.n_variables, model.tables
        ptr, scopes = select(model.scope_ptr, model.scope_vars, factors)
        numbers = select(tables.ptr, tables.values, tables.ids[factors])[1]
        last, chain = ptr[1:] - 1, owners(ptr)
        links = np.delete(np.arange(len(scopes)), last)
        uses = np.bincount(scopes[links], minlength=count)
        self.rank = np.where(uses > 0, uses > 1, 2) * count + np.arange(count)
        links = links[np.lexsort((self.rank[scopes[links]], chain[links]))]
        chain = chain[links]
        self._parents, self._strengths = scopes[links], numbers[links]
        self._leaks = numbers[last][chain]
        self._parity = tables.kinds[tables.ids[factors]][chain] == PARITY
        self._first = np.diff(chain, prepend=-1) > 0
        self.hosts = self._parents[~self._first]
        self._before = count + np.cumsum(~self._first) - 1
        self._after = np.where(np.roll(self._first, -1), scopes[last][chain], self._before + 1)

    def groups(self) -> list[_Group]:
        def group(links: np.ndarray, width: int, tables: np.ndarray) -> _Group:
            columns = self._before, self._parents, self._after
            return _group([column[links] for column in columns[-width:]], tables)

        first, later = self._first & ~self._parity, ~self._first & ~self._parity
        leak, strength = self._leaks[first], self._strengths[first]
        opening = [1 - leak, leak, (1 - leak) * (1 - strength), leak + strength * (1 - leak)]
        going_on = np.tile([1.0, 0, 0, 0, 0, 1, 0, 1], (later.sum(), 1))
        going_on[:, 2], going_on[:, 3] = 1 - self._strengths[later], self._strengths[later]
        groups = [
            group(first, 2, np.stack(opening, 1)),
            group(later, 3, going_on),
            group(self._first & self._parity, 2, Parity().table(2)),
            group(~self._first & self._parity, 3, Parity().table(3)),
        ]
        return [group for group in groups if len(group.arities)]
