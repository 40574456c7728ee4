"""The block program of every method: an inward pass, iterations on any loops, and an outward pass."""

import math
from typing import NamedTuple

import numpy as np

from distbp.discrete.sum_product.clock import Clock, Limits
from distbp.discrete.sum_product.loops import Ending, Loops, Settings
from distbp.discrete.sum_product.parts import Part, Stage
from distbp.discrete.tables.circuit import DOWN, QUERY, TOTAL, UP
from distbp.discrete.tables.messages import Messages
from distbp.discrete.tables.storage import Update
from distbp.runtime.block import Block, Step
from distbp.runtime.collectives import allreduce


class Job(NamedTuple):
    """One run's input to a block: `tables[starts[k]:]` is the factor that `ports[k]` reads.

    `loops` is None if the plan has none.
    """

    ports: np.ndarray
    starts: np.ndarray
    tables: np.ndarray
    loops: Settings | None
    limits: Limits


class Share(NamedTuple):
    """A block's answer. `log_z` is -inf if the evidence is impossible, and NaN if time ran out."""

    log_z: float
    factor_logs: np.ndarray
    probabilities: np.ndarray
    ending: Ending
    planned: float
    surcharge: float


def set_up(block: Block, part: Part) -> None:
    """Compile a block's part, in place of any earlier one."""
    block.store.pop("messages", None)
    block.store.update(part=part, messages=Messages(part.wiring))


def infer(block: Block, job: Job) -> Step[Share]:
    """Propagate, and return this block's marginals and its terms of log Z.

    log Z = sum over clusters of log Z_u - sum over edges of log Z_uv, which on trees telescopes into the
    inward normalisers and is exact, and on loops is the Bethe-Kikuchi estimate.
    """
    part, messages = block.store["part"], block.store["messages"]
    clock = Clock(block, part.visit_work, job.limits)
    clock.expect(part.inward + part.outward)
    factor_logs, ending = clock.fill(messages.load, job.ports, job.starts, job.tables), Ending()
    log_z = float(factor_logs[~np.isfinite(factor_logs)].sum())
    log_z = yield from _tree_pass(block, messages, part.inward, UP, clock, log_z)
    if job.loops:
        depth = clock.fill(messages.reset) if math.isfinite(log_z) else 0.0
        log_z = math.nan if math.isnan(depth) else log_z
        failure, depth = yield from allreduce(block, (min(log_z, 0.0), depth), _worst)
        if math.isfinite(failure):
            ending, failure = yield from Loops(block, job.loops, clock, depth).run()
        clock.settle()
        log_z = log_z - messages.log_overlap() if math.isfinite(failure) else failure
        log_z = -math.inf if log_z == math.inf else log_z
    log_z = yield from _tree_pass(block, messages, part.outward, DOWN | QUERY | TOTAL, clock, log_z)
    queries = np.flatnonzero(part.wiring.kind == QUERY) if math.isfinite(log_z) else part.port_ids[:0]
    return Share(log_z, factor_logs, messages.probabilities(queries), ending, clock.planned, clock.surcharge)


def _worst(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return first[0] + second[0], max(first[1], second[1])


def _tree_pass(
    block: Block, messages: Messages, stages: list[Stage], kinds: int, clock: Clock, log_z: float
) -> Step[float]:
    # A block that has failed sends its log Z in place of tables, so the failure reaches all who depend on it.
    for stage in stages:
        for piece in clock.split(stage.clusters):
            if math.isfinite(log_z):
                log_z += math.nan if clock.late else clock.visit(piece, Update(kinds), owed=True)[0]
        for target, ports in stage.sends.items():
            block.send(target, messages.pack(ports) if math.isfinite(log_z) else log_z)
        for source, ports in stage.receives.items():
            packed = yield from block.receive(source)
            if isinstance(packed, float):
                log_z = packed
            else:
                messages.unpack(ports, packed)
    return log_z
