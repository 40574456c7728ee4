"""The block program of every method: load the tables, then pass inward, iterate, and pass outward."""

from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.max_product import MaxProduct, MaxProductOutput, SearchSettings
from distbp.discrete.joingraph.passes import IterationSettings, TreePasses
from distbp.discrete.joingraph.subplans import Subplan
from distbp.discrete.joingraph.sum_product import SumProductOutput, sum_product
from distbp.discrete.joingraph.tables.messages import MessageStore
from distbp.runtime.block import Block, Step


class PropagationInput(NamedTuple):
    """One run's input to a block: `tables[starts[k]:]` is the factor that `ends[k]` reads.

    `subplan` is None if the block has kept it, `iterations` if there is no iterating, and `search` if the
    plan sums. An `abortable` run ends soon after a request to stop, with an answer or without.
    """

    subplan: Subplan | None
    ends: np.ndarray
    starts: np.ndarray
    tables: np.ndarray
    iterations: IterationSettings | None
    search: SearchSettings | None
    may_abort: bool
    allowance: float
    abortable: bool


def keep_subplan(block: Block, subplan: Subplan) -> None:
    """Compile a block's subplan for many runs, in place of any earlier one."""
    block.store.pop("compiled", None)
    block.store["compiled"] = subplan, MessageStore(subplan.graph)


def propagate_block(block: Block, given: PropagationInput) -> Step[SumProductOutput | MaxProductOutput]:
    """Run a block's share of a plan."""
    subplan = given.subplan
    subplan, messages = (subplan, MessageStore(subplan.graph)) if subplan else block.store["compiled"]
    block.control.abortable = given.abortable
    passes = TreePasses(block, subplan, messages, given.may_abort, given.allowance)
    passes.expect(subplan.inward + ([] if given.search else subplan.outward))
    factor_logs = passes.fill(messages.load, given.ends, given.starts, given.tables)
    if given.search and given.iterations:
        return (yield from MaxProduct(passes, given.iterations, given.search).run(float(factor_logs.sum())))
    return (yield from sum_product(passes, given.iterations, factor_logs))
