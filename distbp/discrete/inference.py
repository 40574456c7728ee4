"""Many questions to one model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from distbp.discrete.api import most_probable
from distbp.discrete.batch import answer_cases
from distbp.discrete.elimination.eliminator import Eliminator, leaves_choice
from distbp.discrete.gibbs import as_distribution
from distbp.discrete.joingraph.budget import MEMORY_SHARE
from distbp.discrete.joingraph.question import checked_joints
from distbp.discrete.model.cases import resolve_cases
from distbp.discrete.model.evidence import Evidence, resolve_evidence
from distbp.discrete.model.names import Index
from distbp.discrete.model.part import Part
from distbp.discrete.model.simplify import explained, merged, reduce_model
from distbp.discrete.options import MarginalOptions
from distbp.discrete.pairwise.model import PairwiseModel
from distbp.discrete.propagation import KeptPropagation
from distbp.discrete.queries import (
    TOO_WIDE,
    answer,
    checked_query,
    eliminated,
    every,
    joint_in,
    options_in,
    restored,
)
from distbp.discrete.results import Labelling, Marginals
from distbp.discrete.sampling import draw
from distbp.errors import InputError
from distbp.runtime.run import Reusable, Run

# The calls that an order is searched for.
_CALLS = 100
# Up to so many entries, a search for a call's own order costs more than it saves.
_UNSEARCHED = 2e7
# A named approximation keeps its graph for evidence on up to this share of the variables.
_LIGHT = 0.1
_FOR_MAP = ("workers", "cluster", "blocks", "time_limit", "memory_limit", "seed", "callback", "progress")


class Inference(Reusable):
    """Prepares a model once, to answer for one evidence after another.

    Takes the arguments of `marginals`, which then hold for every call. Use it in a ``with`` block, or `close`
    it, when it has workers. Threads may share it: their calls take turns, and the wait counts towards a
    `time_limit`.

    Examples
    --------
    >>> from distbp import Model
    >>> model = Model({"a": 2, "b": 2}, [(["a", "b"], [[3, 1], [1, 1]])])
    >>> with Inference(model) as inference:
    ...     [inference.marginals({"b": state})["a"].round(2).tolist() for state in (0, 1)]
    [[0.75, 0.25], [0.5, 0.5]]
    """

    def __init__(
        self,
        model: Any,
        evidence: Mapping[Any, Any] | None = None,
        *,
        query: Any = None,
        joint: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._options = MarginalOptions.parse(options)
        self._source = model
        model = self._model = as_distribution(model)
        self._evidence = resolve_evidence(model, evidence)
        self._query = checked_query(model, query)
        self._joints = [list(scope) for scope in checked_joints(model, joint)]
        self._kept: KeptPropagation | None = None
        self._eliminator: Eliminator | None = None
        with Run(self._options) as run, explained(model, self._evidence):
            self._part = part = Part(model, self._evidence)
            if not leaves_choice(self._options):
                self._keep(run, joint)
                return
            run.require_memory(3 * part.model.tables.values.nbytes, "inference on this model")
            if not (model.compact or model.tables.structured):
                reduce_model(model, self._evidence)
            if not model.tables.structured:
                memory = run.memory(share=MEMORY_SHARE)
                self._eliminator = Eliminator(model, self._evidence, memory, self._options.seed)
                self._eliminator.share_order(every(model, None), _CALLS)

    def marginals(
        self,
        evidence: Mapping[Any, Any] | None = None,
        *,
        query: Any = None,
        joint: Any = None,
        cases: Any = None,
    ) -> Marginals:
        """Return the marginals under this evidence and the one given at the start; earlier calls' is gone.

        A `query` takes the place of the one given at the start, and a `joint` comes on top of any.
        """
        model = self._model
        given = resolve_evidence(model, evidence)
        wanted = self._query if query is None else checked_query(model, query)
        joints = self._joints + [list(scope) for scope in checked_joints(model, joint)]
        table = None if cases is None else resolve_cases(model, cases)
        if joints and table is not None:
            raise InputError("joint does not apply to cases; ask for it one case at a time")
        with self._run(self._options) as run, explained(model, self._evidence, given):
            both = merged(self._evidence, given)
            if table is not None:
                return answer_cases(model, both, table, wanted, run)
            quick = self._eliminator if not (given.soft or joints) else None
            if quick and (found := eliminated(model, quick, given, wanted, run, self._part.numbers)):
                return found
            order = quick.order_within(given.observed, _UNSEARCHED) if quick and wanted is None else None
            if order is not None:
                with run.nested(
                    replace(self._options, order=[*map(Index, order.tolist())]), visible=True
                ) as inner:
                    return answer(model, both, None, None, inner)
            if joint is None and wanted is None and self._keeps(given):
                return self._from_kept(given, run)
            return answer(model, both, wanted, joints, run)

    def most_probable(
        self, evidence: Mapping[Any, Any] | None = None, *, query: Any = None, start: Any = None
    ) -> Labelling:
        """Return what `distbp.most_probable` finds, with this object's limits and workers."""
        given = resolve_evidence(self._model, evidence)
        options = {name: getattr(self._options, name) for name in _FOR_MAP}
        with self._turn(), explained(self._model, self._evidence, given):
            both = merged(self._evidence, given)
            if not isinstance(self._source, PairwiseModel):
                return most_probable(self._model, both, query=query, start=start, **options)
            if both.soft:
                raise InputError("soft evidence needs a Model; add it to the costs")
            nodes = self._source.nodes or range(self._source.n_variables)
            labels = {nodes[v]: both.observed[v] for v in map(Index, np.flatnonzero(both.observed >= 0))}
            return most_probable(self._source, labels, query=query, start=start, **options)

    def sample(
        self, count: int, evidence: Mapping[Any, Any] | None = None, *, seed: int | None = None
    ) -> np.ndarray:
        """Return what `distbp.sample` draws, with this `seed` or else the one given at the start."""
        given = resolve_evidence(self._model, evidence)
        options = self._options if seed is None else replace(self._options, seed=seed)
        with self._run(options) as run, explained(self._model, self._evidence, given):
            return draw(self._model, count, merged(self._evidence, given), run)

    def _keeps(self, given: Evidence) -> bool:
        """Say whether the kept join-graph suits a call better than one for its own evidence."""
        options, observed = self._options, np.mean(given.observed >= 0)
        if options.workers or options.cluster or options.checkpoint:
            return True
        if self._model.tables.structured or self._model.compact:
            return False
        # A network that is too wide as a whole may still be exact, one variable at a time.
        if (
            self._model.bayesian
            and self._eliminator
            and self._eliminator.order_within(given.observed, TOO_WIDE) is None
        ):
            return False
        return bool(observed <= _LIGHT * (options.method not in ("auto", "exact")))

    def _keep(self, run: Run, joint: Any) -> KeptPropagation:
        model, part = self._model, self._part
        with ExitStack() as exits, part.blaming():
            options, joint = options_in(part, model, run), joint_in(part, model, joint)
            self._kept = KeptPropagation(part.model, part.evidence, joint, options, run, exits)
            self._exits.enter_context(exits.pop_all())
        return self._kept

    def _from_kept(self, given: Evidence, run: Run) -> Marginals:
        kept, part = self._kept or self._keep(run, self._joints), self._part
        with part.blaming():
            return restored(part, self._model, None, lambda: kept.marginals(part.translated(given), run))
