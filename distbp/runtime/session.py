"""A set of blocks that lives through several runs, in whichever engine, and survives lost actors."""

import logging
import math
from typing import Any, Self

from distbp.errors import ClusterError
from distbp.runtime.block import Placement, Program
from distbp.runtime.engine import BlocksLost, Engine, Inputs
from distbp.runtime.in_process import InProcessEngine
from distbp.runtime.monitor import Monitor
from distbp.runtime.options import RunOptions
from distbp.runtime.run import Run

logger = logging.getLogger(__name__)

MOST_RECOVERIES = 5
# The seconds of work that repay a calibration of the actors.
_WORTH_BALANCING = 1.0


def _nothing(_: int) -> None:
    return None


class Session:
    """Runs block programs on `placement.blocks` blocks.

    A program is a module-level function ``program(block, payload)``, and a generator if it ever receives.
    ``inputs(k)`` makes the payload of block k, and is called again when a run has to be repeated. Arrays in
    payloads and results stay writable or read-only in both engines. In process they are the very same
    objects; on Ray a read-only one is not copied out of shared memory.

    A session that goes out of scope frees its blocks as `close` does.
    """

    def __init__(self, options: RunOptions, placement: Placement) -> None:
        self.placement = placement
        self.blocks = placement.blocks
        self._prepared: dict[Program, Inputs] = {}
        self._wiped = False
        self._free_to_cut = options.blocks is None and options.auto_partition
        self._engine: Engine
        if placement.workers:
            from distbp.runtime.ray.engine import RayEngine

            self._engine = RayEngine(options.cluster, placement, options.delays)
        else:
            self._engine = InProcessEngine(placement.blocks, options.delays)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Free the blocks, and stop Ray if this session started it."""
        self._prepared.clear()
        self._engine.close()

    def speeds(self, run: Run, seconds: float = math.inf) -> list[float]:
        """Return the share of the work that suits each block, relative to the usual one.

        Each is exactly 1 unless actors clearly differ in speed. So it is for work of few `seconds` on one
        core, and if the caller has set `blocks` or `partitioner`, for which results repeat to the bit.
        """
        if not self._free_to_cut or seconds < _WORTH_BALANCING or min(self.placement) < 2:
            return [1.0] * self.blocks
        self._wiped |= not self._engine.intact(run.monitor)
        return self._engine.speeds(run.monitor)

    def prepare(self, program: Program, inputs: Inputs | None, run: Run) -> list[Any]:
        """Run a program that fills `block.store`, and remember it for rebuilding the stores after a loss.

        It takes the place of an earlier preparation by the same program.
        """
        results = self.run(program, inputs, run)
        if self.placement.workers:
            self._prepared.pop(program, None)
            self._prepared[program] = inputs or _nothing
        return results

    def run(self, program: Program, inputs: Inputs | None, run: Run) -> list[Any]:
        """Run a program on every block, and return their results in order."""
        monitor = run.monitor
        for attempt in range(MOST_RECOVERIES + 1):
            try:
                self._wiped |= not self._engine.intact(monitor)
                for earlier in self._prepared.items() if self._wiped else ():
                    self._run_once(*earlier, monitor)
                self._wiped = False
                return self._run_once(program, inputs or _nothing, monitor)
            except BlocksLost as loss:
                if attempt == MOST_RECOVERIES:
                    raise ClusterError(f"gave up after {attempt} recoveries. The last loss: {loss}") from loss
                run.account.recoveries += 1
                logger.warning("recovering: %s", loss)
        raise AssertionError

    def _run_once(self, program: Program, inputs: Inputs, monitor: Monitor) -> list[Any]:
        monitor.begin(self.placement)
        try:
            return self._engine.run(program, inputs, monitor)
        finally:
            monitor.end()
