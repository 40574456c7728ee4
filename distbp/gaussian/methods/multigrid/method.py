"""The driver's side of the multilevel method."""

from typing import Any

import numpy as np

from distbp.gaussian.blocks import assemble, split
from distbp.gaussian.matrix import Matrix, Rows, Vector, read_only
from distbp.gaussian.method import Attempt, Goal, Method
from distbp.gaussian.methods.multigrid import programs, survey
from distbp.gaussian.methods.multigrid.hierarchy import Summary
from distbp.gaussian.methods.multigrid.ranges import THIN_BOUNDARY, Numbering, even_starts
from distbp.runtime.block import Program
from distbp.runtime.run import Run
from distbp.runtime.session import Inputs

# One core's time for a typical set-up and solve.
SECONDS_PER_ENTRY = 1.6e-7


def hierarchy_bytes(size: int, entries: int, smoothed: bool) -> int:
    """Estimate the peak memory of the levels and their vectors, beyond the matrix."""
    return 84 * size + (28 if smoothed else 8) * entries


def stall_rules(entries: int) -> dict[str, int]:
    """Return when to give up. Conjugate gradients has long plateaus, which a small problem can sit out."""
    return {"grace": int(np.clip(2e9 / entries, 200, 5000)), "patience": 20_000}


class Multilevel(Method):
    """Conjugate gradients, preconditioned by message passing on a hierarchy of coarse graphs."""

    name = "multilevel"

    @classmethod
    def memory(cls, matrix: Matrix, blocks: int) -> int:
        smoothed = survey.calls_for_smoothing(survey.smoothing_votes(matrix.rows, matrix.diagonal))
        copies = (blocks > 1) + survey.scattered(matrix.rows)
        levels = hierarchy_bytes(matrix.size, matrix.nnz, smoothed)
        return levels + copies * (12 * matrix.nnz + 16 * matrix.size)

    @property
    def work(self) -> int:
        """The matrix entries that one iteration reads."""
        return sum(level.entries * level.passes * (3 if level.smoothed else 1) for level in self._levels)

    def set_up(self, run: Run) -> None:
        seconds = SECONDS_PER_ENTRY * self.matrix.nnz
        self.check_memory(self.memory(self.matrix, self.options.placement(seconds).blocks))
        self.open(seconds)
        blocks = self.session.blocks
        self._in_ranges = (
            blocks > 1
            and "partitioner" not in self.options.given
            and 2 * (blocks - 1) * survey.band(self.matrix.rows) <= THIN_BOUNDARY * self.matrix.size
        )
        self._assignment = None if self._in_ranges else self.assignment(edge_weights=True)
        self.update(self.matrix, run)

    def update(self, matrix: Matrix, run: Run) -> None:
        self.matrix, count, c = matrix, self.session.blocks, float(self.options.c or 0)
        shares: list[Any]
        if self._in_ranges:
            starts = even_starts(matrix.size, count)
            shares = [_row_range(matrix, Numbering(starts, k)) for k in range(count)]
        else:
            shares = split(matrix, self._assignment, count)
        self._nodes = [share.nodes for share in shares]
        self._levels = self.session.prepare(programs.set_up, lambda k: (shares[k], c), run)[0]
        self._torn = False

    def solve(self, goal: Goal) -> Attempt:
        def inputs(k: int) -> programs.Task:
            criteria, x0 = goal.start(self.options, **stall_rules(self.matrix.nnz))
            nodes = self._nodes[k]
            return programs.Task(goal.b[nodes], None if x0 is None else x0[nodes], goal.rule, criteria)

        results = self._run(programs.solve, inputs, goal.run)
        _, status, self._levels = results[0]
        assert status.reason
        x = assemble(self._nodes, [result[0] for result in results])
        return Attempt(x, status.reason, status.iteration, {"c": self.options.c} if self.options.c else {})

    def precondition(self, r: Vector, run: Run) -> Vector:
        return assemble(self._nodes, self._run(programs.precondition, lambda k: r[self._nodes[k]], run))

    def _run(self, program: Program, inputs: Inputs, run: Run) -> list[Any]:
        """Run a program that may build the levels which waited. If it is cut short, only some have them."""
        if self._torn:
            self.update(self.matrix, run)
        self._torn = len(self._levels) == 1
        results = self.session.run(program, inputs, run)
        self._torn = False
        return results

    def describe(self) -> str:
        return describe(self._levels)


def describe(levels: list[Summary]) -> str:
    """Return a table of the levels."""
    lines = [f"{'level':>5} {'nodes':>13} {'entries':>14} {'blocks':>6} {'passes':>6}  next"]
    for index, (nodes, entries, blocks, passes, kind) in enumerate(levels):
        lines.append(f"{index:>5} {nodes:>13,} {entries:>14,} {blocks:>6} {passes:>6}  {kind}")
    return "\n".join(lines)


def _row_range(matrix: Matrix, numbering: Numbering) -> programs.RowRange:
    nodes, (indptr, indices, data) = numbering.own, matrix.rows
    entries = slice(indptr[nodes.start], indptr[nodes.stop])
    rows = Rows.of(indptr[nodes.start : nodes.stop + 1] - entries.start, indices[entries], data[entries])
    scale = np.empty(0) if matrix.scale is None else matrix.scale[nodes]
    return programs.RowRange(rows, numbering, read_only(scale, np.float64))
