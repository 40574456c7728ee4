"""The block programs of bounds and sampling. Blocks work alone, and one without input rests."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.joingraph.exact.cases import CaseSolver
from distbp.discrete.joingraph.exact.cutset import CutsetPlan
from distbp.discrete.joingraph.plan import Queries
from distbp.discrete.joingraph.refinement.particles import Proposal, Sample, Sampler
from distbp.discrete.joingraph.refinement.weighted import MiniBuckets
from distbp.discrete.model.factors import Factors
from distbp.runtime.block import Block


class Bounding(NamedTuple):
    factors: Factors
    queries: Queries
    ibound: int
    iterations: int


class Sampling(NamedTuple):
    """A run for each of the `seeds`, which is given up beyond an `allowance` of operations."""

    proposal: Proposal
    particles: int
    seeds: list[tuple[int, int]]
    allowance: float


class Summing(NamedTuple):
    plan: CutsetPlan
    factors: Factors
    cases: np.ndarray


def keep_sampler(block: Block, given: Bounding | None) -> float:
    """Put a sampler in the place of any earlier one, and return its mini-buckets' upper bound on log Z."""
    block.store.pop("sampler", None)
    if given is None:
        return math.inf
    block.control.abortable = True
    tables, upper = MiniBuckets(given.factors, given.ibound).tighten(given.iterations)
    block.store["sampler"] = Sampler(given.factors, tables, given.queries)
    return upper


def run_sampler(block: Block, given: Sampling | None) -> list[Sample]:
    if given is None:
        return []
    block.control.abortable = True
    sampler = block.store["sampler"]
    return [sampler.run(given.proposal, given.particles, seed, given.allowance) for seed in given.seeds]


def sum_some_cases(block: Block, given: Summing | None) -> float:
    """Return the logarithm of these cases' part of Z."""
    if given is None or not len(given.cases):
        return -math.inf
    block.control.abortable = True
    solver = CaseSolver(given.plan, given.factors)
    return float(np.logaddexp.reduce([solver.log_z(case) for case in given.cases]))
