"""Removes what inference need not see: evidence, impossible states, one-state variables, idle axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from distbp.discrete.model.evidence import Evidence
from distbp.discrete.model.factors import Factors, restrict, transpose
from distbp.discrete.model.network import Model
from distbp.errors import InputError
from partitioners._core.interruption import LONG_ENTRIES, haltable, poll_before
from partitioners._core.jit import kernel
from partitioners._core.segments import lengths, owners, pointers, spans


class Impossible(Exception):
    """Every assignment that agrees with the evidence has probability zero. `variable` is where it showed."""

    def __init__(self, variable: int | None = None) -> None:
        super().__init__(variable)
        self.variable = variable


@contextmanager
def explained(model: Model, *evidence: Evidence) -> Iterator[None]:
    """Turn `Impossible` into an `InputError` in the model's own names."""
    try:
        yield
    except Impossible as proof:
        where = "" if proof.variable is None else f": no state of {model.name(proof.variable)!r} is left"
        if any(evidence):
            raise InputError(f"the evidence is impossible: it has probability zero{where}") from None
        raise InputError(f"the model is impossible: every assignment has probability zero{where}") from None


def merged(first: Evidence, second: Evidence) -> Evidence:
    """Return two pieces of evidence as one."""
    both = np.minimum(first.observed, second.observed) >= 0
    for v in np.flatnonzero(both & (first.observed != second.observed))[:1]:
        raise Impossible(int(v))
    soft = first.soft | {v: weights * first.soft.get(v, 1.0) for v, weights in second.soft.items()}
    return Evidence(np.maximum(first.observed, second.observed), soft)


@dataclass(frozen=True)
class Reduced:
    """A model over its undecided variables, with the way back to the original's.

    Attributes
    ----------
    factors : Factors
        Each has at least one variable, and each variable at least two states.
    variables : ndarray
        The original index of each variable.
    allowed : ndarray of bool
        Per original state, whether it remains.
    state_ptr : ndarray
        Where each original variable's states begin.
    log_scale : float
        The log of the product of the factors that became constants.
    """

    factors: Factors
    variables: np.ndarray
    allowed: np.ndarray
    state_ptr: np.ndarray
    log_scale: float

    def renumbered(self, order: np.ndarray) -> "Reduced":
        """Return the same model with its variables numbered along `order`."""
        factors = self.factors.renumbered(order)
        return Reduced(factors, self.variables[order], self.allowed, self.state_ptr, self.log_scale)

    def numbers(self) -> np.ndarray:
        """Return each original variable's number here, or -1 if it is decided."""
        numbers = np.full(len(self.state_ptr) - 1, -1)
        numbers[self.variables] = np.arange(len(self.variables))
        return numbers

    def states(self) -> np.ndarray:
        """Return the position among the original states of each state here, variable by variable."""
        positions = spans(self.state_ptr[self.variables], lengths(self.state_ptr)[self.variables])
        return positions[self.allowed[positions]]

    def assignment(self, states: np.ndarray) -> np.ndarray:
        """Return the original's assignment for one state of each variable here."""
        choice = pointers(self.allowed)[self.state_ptr[:-1]]
        choice[self.variables] += states
        return np.flatnonzero(self.allowed)[choice] - self.state_ptr[:-1]

    def states_of(self, assignment: np.ndarray) -> np.ndarray:
        """Return the state of each variable here, for a possible assignment of the original."""
        before = pointers(self.allowed)
        first = self.state_ptr[self.variables]
        return before[first + assignment[self.variables]] - before[first]


def reduce_model(model: Model, evidence: Evidence) -> Reduced:
    """Apply the evidence, soft evidence as factors, and simplify."""
    factors = Factors(model.cardinalities, model.scope_ptr, model.scope_vars, model.table_ptr, model.values)
    if evidence.soft:
        softened = np.array(list(evidence.soft))
        factors = factors.extended(
            np.ones_like(softened), softened, np.concatenate([*evidence.soft.values()])
        )
    return simplify(factors, observed_states(model, evidence))


def observed_states(model: Model, evidence: Evidence) -> np.ndarray:
    """Return, for each state of each variable, whether it agrees with the hard evidence."""
    state_ptr = pointers(model.cardinalities)
    allowed = (evidence.observed < 0)[owners(state_ptr)]
    observed = evidence.observed >= 0
    allowed[(state_ptr[:-1] + evidence.observed)[observed]] = True
    return allowed


def simplify(factors: Factors, allowed: np.ndarray) -> Reduced:
    """Restrict factors to the `allowed` states, less those that arc consistency rules out."""
    count = factors.variable_count
    state_ptr = pointers(factors.cardinalities)
    allowed = allowed.copy()
    if not factors.values.all():
        holders = transpose(factors.scope_ptr, factors.scopes, count)
        queue = np.arange(factors.factor_count), np.ones(factors.factor_count, bool)
        scratch = np.empty_like(allowed), np.empty_like(factors.scopes)
        arguments = factors, state_ptr, *holders, allowed, *queue, *scratch
        # A table is read again whenever one of its variables loses a state.
        reads = len(factors.values) * factors.cardinalities.max()
        haltable(_make_consistent, *arguments, long=reads > LONG_ENTRIES)
    remaining = lengths(pointers(allowed)[state_ptr])
    if not remaining.all():
        raise Impossible(int(remaining.argmin()))
    variables = np.flatnonzero(remaining > 1)
    if len(variables) < count or not allowed.all():
        names = np.where(remaining > 1, np.cumsum(remaining > 1) - 1, -1)
        factors = restrict(factors, allowed, names[factors.scopes], remaining[variables])
    poll_before(len(factors.scopes), len(factors.values))
    names = np.empty_like(factors.scopes)
    _name_live_axes(factors, names)
    if (names < 0).any():
        factors = restrict(factors, np.ones(factors.cardinalities.sum(), bool), names, factors.cardinalities)
    factors, log_scale = _without_constants(factors)
    return Reduced(factors, variables, allowed, state_ptr, log_scale)


def _without_constants(factors: Factors) -> tuple[Factors, float]:
    kept = factors.arities > 0
    if kept.all():
        return factors, 0.0
    constants = factors.values[factors.table_ptr[:-1][~kept]]
    if not constants.all():
        raise Impossible
    rest = factors._replace(
        scope_ptr=pointers(factors.arities[kept]),
        table_ptr=pointers(lengths(factors.table_ptr)[kept]),
        values=factors.values[kept.repeat(lengths(factors.table_ptr))],
    )
    return rest, float(np.log(constants).sum())


@kernel(allocates=False)
def _name_live_axes(factors: Factors, names: np.ndarray) -> None:
    # An axis along which a table is constant is named -1: dropping it spares the graph its edges.
    for f in range(len(factors.scope_ptr) - 1):
        stride = 1
        for k in range(factors.scope_ptr[f + 1] - 1, factors.scope_ptr[f] - 1, -1):
            names[k], period = -1, stride * factors.cardinalities[factors.scopes[k]]
            start = factors.table_ptr[f]
            while start < factors.table_ptr[f + 1] and names[k] < 0:
                for j in range(start, start + period - stride):
                    if factors.values[j] != factors.values[j + stride]:
                        names[k] = factors.scopes[k]
                        break
                start += period
            stride = period


@kernel(allocates=False)
def _make_consistent(
    halt: np.ndarray,
    factors: Factors,
    state_ptr: np.ndarray,
    holder_ptr: np.ndarray,
    holders: np.ndarray,
    allowed: np.ndarray,
    queue: np.ndarray,
    waiting: np.ndarray,
    supported: np.ndarray,
    state: np.ndarray,
) -> None:
    # A state stays while each of its factors has a positive entry with it and with allowed states only.
    head, tail, count = 0, len(queue), len(queue)
    while head < tail and not halt[0]:
        f = queue[head % count]
        head += 1
        first, last = factors.scope_ptr[f], factors.scope_ptr[f + 1]
        doubtful, barred = 0, 0
        for k in range(first, last):
            state[k] = state_ptr[factors.scopes[k]]
            barred += not allowed[state[k]]
            for s in range(state[k], state_ptr[factors.scopes[k] + 1]):
                supported[s] = False
                doubtful += allowed[s]
        for j in range(factors.table_ptr[f], factors.table_ptr[f + 1]):
            if barred == 0 and factors.values[j] > 0:
                for k in range(first, last):
                    doubtful -= not supported[state[k]]
                    supported[state[k]] = True
                if doubtful == 0:
                    break
            for k in range(last - 1, first - 1, -1):
                v = factors.scopes[k]
                barred += allowed[state[k]]
                state[k] = state[k] + 1 if state[k] + 1 < state_ptr[v + 1] else state_ptr[v]
                barred -= allowed[state[k]]
                if state[k] != state_ptr[v]:
                    break
        for k in range(first, last):
            v, lost, left = factors.scopes[k], False, False
            for s in range(state_ptr[v], state_ptr[v + 1]):
                lost |= allowed[s] and not supported[s]
                allowed[s] = supported[s]
                left |= supported[s]
            if not left:
                return
            if lost:
                for h in range(holder_ptr[v], holder_ptr[v + 1]):
                    if not waiting[holders[h]]:
                        queue[tail % count], waiting[holders[h]] = holders[h], True
                        tail += 1
        waiting[f] = False
