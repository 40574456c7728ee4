"""Runs the kernels of bucket elimination on one model: its orders, its memory, and when to use logarithms."""

import math
from functools import cached_property

import numpy as np

from distbp.discrete.elimination.buckets import WIDEST, Network, Tree, build
from distbp.discrete.elimination.passes import LOG_SUM, MAX, ROW, SUM, Work, decode, inward, posteriors
from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.factors import primal_graph
from distbp.discrete.model.network import Model
from distbp.discrete.model.part import relevant
from distbp.discrete.model.simplify import Impossible
from distbp.discrete.model.tables import Tables
from distbp.discrete.options import JoinGraphOptions
from partitioners._core.interruption import LONG_ENTRIES, haltable, poll
from partitioners._core.segments import distinct, lengths, pointers, select
from partitioners.ordering.order_search import OrderSearch

# A case with more entries along the shared order repays an order of its own.
_OWN_ORDER = 2e5
# The join-graph engine is faster on a case with more entries than this for each of the model's own.
_PER_ENTRY = 30
# A search for an order may take this many steps for each entry that it could save, and so many in all.
_STEPS_PER_ENTRY, _MOST_STEPS = 0.1, 2e7
# Where no other engine can take over, it may take so many times as long.
_THOROUGH = 25
# The bytes of an entry of the largest cluster and of a message, and those of a variable or a factor.
_CLUSTER_BYTES, _MESSAGE_BYTES, _NODE_BYTES = 13, 8, 100
# What a call may set without naming a method or a place to run it.
_NEUTRAL = frozenset({"seed", "time_limit", "memory_limit", "callback", "progress", "rtol"})


def leaves_choice(options: JoinGraphOptions, *others: str) -> bool:
    """Say whether the options, these `others` aside, allow any exact method in this process."""
    settled = {"method": "exact", "workers": 0, "blocks": 1}
    named = options.given - _NEUTRAL - {*others}
    return all(name in settled and getattr(options, name) == settled[name] for name in named)


class Eliminator:
    """Answers for a model of dense tables, under `evidence` and any further observations.

    It takes on a case of up to `limit` entries that fits in `memory` bytes.
    """

    def __init__(self, model: Model, evidence: Evidence, memory: float, seed: int) -> None:
        model = self._model = _with_likelihoods(model, evidence)
        tables, counts = model.tables, model.cardinalities
        self._observed = np.where(counts == 1, 0, evidence.observed)
        self._seed = seed
        starts = tables.ptr[tables.ids]
        self._network = Network(counts, model.scope_ptr, model.scope_vars, starts, *model.families)
        self._reach = np.concatenate([_reaches(tables)[tables.ids], np.ones(model.n_variables)])
        self._own_bytes = 3 * tables.values.nbytes + _NODE_BYTES * len(self._reach)
        self._spare = memory - self._own_bytes
        self.limit = _OWN_ORDER + _PER_ENTRY * model.written_entries
        self._tree: Tree | None = None
        self._space: tuple[np.ndarray, ...] = (np.empty(0),) * 4

    def share_order(self, wanted: np.ndarray, repeats: float, observed: np.ndarray | None = None) -> None:
        """Find the order for about so many cases, which observe or ask about only the `wanted` variables.

        All of them have the `observed` ones.
        """
        states = self._observed if observed is None else np.maximum(self._observed, observed - 1)
        self._tree = self._ordered(states, wanted, repeats)

    def posteriors(
        self, cases: np.ndarray, query: np.ndarray, reorders: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each case's marginals of the `query`, one after another, and its log Z.

        That is -inf for an impossible case, and NaN for one beyond the `limit`. If it `reorders`, a wide
        case gets an order of its own.
        """
        assert self._tree is not None
        ptr = pointers(self._model.cardinalities[query])
        places = np.full(self._model.n_variables, -1)
        places[query] = ptr[:-1]
        contradicted = ((cases >= 0) & (self._observed >= 0) & (cases != self._observed)).any(axis=1)
        cases = np.ascontiguousarray(np.maximum(cases, self._observed), np.int64)
        out, log_z, entries = np.empty((len(cases), ptr[-1])), np.empty(len(cases)), np.empty(len(cases))

        def run(rows: slice, tree: Tree, mode: int, most: float, largest: float, stored: float) -> None:
            work = self._work(mode, largest, stored)
            given = self._network, tree, work, mode, cases[rows], places >= 0, places, most
            long = len(cases[rows]) * (most + len(self._reach)) > LONG_ENTRIES
            haltable(posteriors, *given, out[rows], log_z[rows], entries[rows], long=long)

        most = max(0.0, min(_OWN_ORDER, self._spare / (_CLUSTER_BYTES + _MESSAGE_BYTES)))
        run(slice(None), self._tree, SUM, most, most, most)
        # The outward pass costs twice the inward one, and visits only what leads to the query.
        limit = self.limit / (1 + 2 * len(query) / len(places))
        for c in np.flatnonzero(np.isnan(log_z) & ~contradicted):
            poll()
            tree = self._tree
            if reorders and entries[c] > _OWN_ORDER + _PER_ENTRY * len(self._reach):
                own = self._ordered(cases[c], query, 1)
                tree = own if build(self._network, own, cases[c], places >= 0)[0] < entries[c] else tree
            needed, largest, stored = build(self._network, tree, cases[c], places >= 0)
            if needed <= limit and self._bytes(largest, stored) <= self._spare:
                for mode in (SUM, LOG_SUM):
                    if math.isnan(log_z[c]):
                        run(slice(c, c + 1), tree, mode, needed, largest, stored)
        out[contradicted], log_z[contradicted] = math.nan, -math.inf
        return out, log_z

    def plan(self, maximizes: bool) -> tuple[float, float]:
        """Order the model for `send`, and return the entries and the bytes that it will take."""
        count = self._model.n_variables
        asked = np.full(count, maximizes)
        self._tree = self._ordered(self._observed, np.flatnonzero(asked), 1, thorough=not maximizes)
        self._sizes = build(self._network, self._tree, self._observed, asked)
        self._mode = MAX if maximizes else SUM
        return self._sizes[0], self._own_bytes + self._bytes(*self._sizes[1:])

    def send(self) -> float:
        """Make the inward pass, and return log Z or the log of the maximum."""
        entries, largest, stored = self._sizes
        work = self._work(self._mode, largest, stored)
        log_z = haltable(inward, self._network, self._tree, work, self._mode, long=entries > LONG_ENTRIES)
        if math.isnan(log_z) and self._mode == SUM:
            self._mode = LOG_SUM
            return self.send()
        if log_z == -math.inf:
            raise Impossible
        return log_z

    def assignments(self, first: int, count: int) -> np.ndarray:
        """After `send`, return so many draws from number `first` on, or the best assignment."""
        out = np.tile(self._observed, (count, 1))
        seed = int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0] >> 1)
        given = self._network, self._tree, self._work(self._mode, *self._sizes[1:]), self._mode
        haltable(decode, *given, seed, first, out, long=out.size > LONG_ENTRIES / 10)
        return out

    def order_within(self, states: np.ndarray, entries: float) -> np.ndarray | None:
        """Return the shared order, if all marginals of a case take at most so many entries along it."""
        assert self._tree is not None
        states, asked = np.maximum(states, self._observed), np.ones(len(states), np.bool_)
        return self._tree.order if build(self._network, self._tree, states, asked)[0] <= entries else None

    @cached_property
    def _is_chain(self) -> bool:
        """Whether each factor is over one variable, or over one and the next."""
        ptr, scopes = self._model.scope_ptr, self._model.scope_vars
        pairs = ptr[:-1][lengths(ptr) > 1]
        return bool(lengths(ptr).max(initial=0) <= 2 and (abs(scopes[pairs + 1] - scopes[pairs]) == 1).all())

    def _ordered(
        self, states: np.ndarray, wanted: np.ndarray, repeats: float, thorough: bool = False
    ) -> Tree:
        model = self._model
        needed, kept = relevant(model, Evidence(states, {}), wanted)
        free = needed & (states < 0)
        if self._is_chain or not free.any():
            return Tree.empty(np.arange(model.n_variables), self._network)
        ptr, scopes = select(model.scope_ptr, model.scope_vars, np.flatnonzero(kept))
        cliques = distinct(pointers(free[scopes])[ptr]), (np.cumsum(free) - 1)[scopes[free[scopes]]]
        variables = np.flatnonzero(free)
        graph = primal_graph(len(variables), *cliques)
        search = OrderSearch(*graph, model.cardinalities[variables], WIDEST, self._seed, cliques)
        found = search.improve(
            search.attempt("weighted-min-fill"),
            lambda best: min(
                _STEPS_PER_ENTRY * repeats * best.entries,
                _MOST_STEPS * (_THOROUGH if thorough and best.complete else 1),
            ),
        )
        return Tree.empty(np.concatenate([np.flatnonzero(~free), variables[found.order]]), self._network)

    @cached_property
    def _logs(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self._model.tables.values)

    @staticmethod
    def _bytes(largest: float, stored: float) -> float:
        return _CLUSTER_BYTES * largest + _MESSAGE_BYTES * stored

    def _work(self, mode: int, largest: float, stored: float) -> Work:
        states = self._model.cardinalities.max()
        sizes = stored, max(1.5 * largest, states) + 1, largest / ROW + 1, min(largest, ROW * states) + 1
        self._space = tuple(
            array if len(array) > size else np.empty(int(size) + 1, dtype)
            for array, size, dtype in zip(self._space, sizes, (float, float, np.int64, np.int64), strict=True)
        )
        return Work(self._model.tables.values if mode == SUM else self._logs, self._reach, *self._space)


def _with_likelihoods(model: Model, evidence: Evidence) -> Model:
    if not evidence.soft:
        return model
    variables = np.array(list(evidence.soft))
    added = Tables.dense(pointers(model.cardinalities[variables]), np.concatenate([*evidence.soft.values()]))
    return Model.from_tables(
        model.cardinalities,
        np.append(model.scope_ptr, model.scope_ptr[-1] + 1 + np.arange(len(variables))),
        np.append(model.scope_vars, variables),
        Tables.joined([model.tables, added]),
        model.bayesian,
    )


def _reaches(tables: Tables) -> np.ndarray:
    least, most = tables.ranges()
    return np.minimum(least, 1 / np.maximum(most, 1))
