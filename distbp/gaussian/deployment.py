"""A method on a distributed matrix of its own: the driver's handle, and the programs behind it."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from distbp.gaussian.matrix.checks import Profile
from distbp.gaussian.matrix.equilibration import Operator
from distbp.gaussian.matrix.layout import Redistribution
from distbp.gaussian.matrix.near_null_space import Hint
from distbp.gaussian.matrix.rows import Vector, read_only
from distbp.gaussian.matrix.sources import (
    Cutout,
    Cutting,
    Distribution,
    InMemory,
    Ranges,
    Sample,
    Share,
    Source,
    row_bytes,
)
from distbp.gaussian.method_table import METHODS, method_class
from distbp.gaussian.methods.base import FLOPS_PER_SECOND, Cost, CostLimit, Method
from distbp.gaussian.options import SolveOptions
from distbp.runtime.block import Block, Placement, Program, Step
from distbp.runtime.run import Run
from distbp.runtime.session import Inputs, Session

_ACTOR_BYTES = 4e8
# Moving rows that all lie on a boundary takes eleven copies of them, and the first estimate counts one.
_MOST_UNDERESTIMATE = 11


@dataclass
class Resident:
    """What a block keeps between programs. `b` is its share of the source's own right-hand side."""

    operator: Operator
    method: Method
    b: Vector | None
    redistribution: Redistribution | None
    owns_rows: bool
    is_set_up: bool = False
    iterate: Vector | None = None
    """Where a solve stopped, while the driver decides whether it should go on."""

    def ready(self, block: Block) -> Step[Any]:
        """Return the method, after setting it up if it is not."""
        if not self.is_set_up:
            yield from self.method.set_up(block, self.operator)
            if self.owns_rows and (product := self.method.product()):
                self.operator.borrow(product)
            self.is_set_up = True
        return self.method

    def from_driver(self, block: Block, values: Vector) -> Step[Vector]:
        """Turn the rows that the driver gave this block into those that it owns."""
        return (yield from self.redistribution.forth(block, values)) if self.redistribution else values

    def for_driver(self, block: Block, values: Vector) -> Step[Vector]:
        """Undo `from_driver`."""
        if self.redistribution:
            values = yield from self.redistribution.back(block, values)
        # A part is only ever copied into the whole, and a read-only one is not copied on its way there.
        return values if block.count == 1 else read_only(values, float)


def resident(block: Block) -> Resident:
    """Return what a deployment keeps in this block."""
    return block.store["resident"]


class _Installation(NamedTuple):
    loader: Callable[[Block], Step[Share]]
    kind: type[Method]
    options: SolveOptions
    owns_rows: bool
    same_pattern: bool
    hint: Hint


def _install(block: Block, installation: _Installation) -> Step[tuple[Profile, int]]:
    loader, kind, options, owns_rows, same_pattern, hint = installation
    method = resident(block).method if same_pattern and block.store else kind(options)
    block.store.clear()
    matrix, nodes, b, redistribution, digest = yield from loader(block)
    operator = yield from Operator.of(block, matrix, nodes, kind.form)
    kept = block.store["resident"] = Resident(operator, method, b, redistribution, owns_rows)
    if hint.values is not None:
        hint = hint._replace(values=(yield from kept.from_driver(block, hint.values)))
    operator.hint = hint
    return matrix.profile, digest


def _estimate(_: Block, payload: tuple[Callable[[], tuple[Sample, float]], type[Method]]) -> list[float]:
    sample, moving = payload[0]()
    return [sample.entries, max(_streamed_bytes(payload[1], sample), moving)]


def _analyse(block: Block, limit: CostLimit) -> Step[Cost]:
    return resident(block).method.cost(block, resident(block).operator, limit)


def _set_up(block: Block, _: None) -> Step[None]:
    yield from resident(block).ready(block)


def _hosted(block: Block, payload: tuple[Program, Any]) -> Step[tuple[Any, str | None, bool]]:
    """Run a program. Add what block 0 has set up, and whether a run that is cut short can spoil that."""
    step = payload[0](block, payload[1])
    del payload
    result = (yield from step) if isinstance(step, Generator) else step
    kept = resident(block)
    if block.index or not kept.is_set_up:
        return result, None, False
    return result, kept.method.describe(), kept.method.complete


def _streamed_bytes(kind: type[Method], sample: Sample) -> float:
    """Estimate the peak of blocks that read their own rows and b."""
    rows, size = row_bytes(sample.size, sample.entries), sample.size
    # A block lets go of rows that it can borrow before it makes the vectors of a solve.
    return kind.memory(sample) + (
        max(16 * size, rows - 48 * size) if kind.lends_product else rows + 16 * size
    )


class Deployment:
    """The method `name` on blocks that hold `source`. Each step is taken when it is first needed.

    `description` is None until the method is set up. `seconds` replaces the method's own guess of one core's
    time. `inverse` says that a direct method will invert the matrix too, and `reused` that updates will come.
    """

    distribution: Distribution
    digest: int

    def __init__(
        self,
        name: str,
        source: Source,
        options: SolveOptions,
        seconds: float = 0.0,
        inverse: bool = False,
        reused: bool = False,
    ) -> None:
        self.name = name
        self.kind = method_class(name)
        self.direct = METHODS[name].direct
        self.source = source
        self.cost = Cost(complete=False)
        self.description: str | None = None
        self._seconds = seconds or self.kind.seconds_per_entry * source.entries
        self.placement = options.placement(self._seconds, source.size)
        self._options = options
        self._inverse = inverse
        self._reused = reused
        self._session: Session | None = None
        self._loaded = False
        self._robust = False
        self._placed = False

    def close(self) -> None:
        """Free the blocks."""
        session, self._session = self._session, None
        self._loaded = False
        if session:
            session.close()

    def memory(self) -> float:
        """Estimate the peak bytes, before any row of a source is read, beyond a matrix that is in memory."""
        source = self.source
        if self.cost.complete:
            return self.cost.memory
        if not isinstance(source, InMemory):
            rows = _streamed_bytes(self.kind, Sample(source.size, source.entries))
            return rows + _ACTOR_BYTES * self.placement.workers
        sample = Sample(source.size, source.entries, source.matrix.rows, source.matrix.diagonal)
        return self.kind.memory(sample) + (self.placement.blocks > 1) * row_bytes(source.size, source.entries)

    def load(self, run: Run) -> Session:
        """Bring the matrix to the blocks, unless it is there, and return their session."""
        if self._session is None:
            self._session = self._open(run)
        if not self._loaded:
            self._install(run, self._session, same_pattern=False)
        return self._session

    def _open(self, run: Run) -> Session:
        source, what = self.source, f"method {self.name!r} on {self.source.size:,} unknowns"
        if not (self.direct and isinstance(source, InMemory)):
            run.require_memory(self.memory(), what)
        options = replace(self._options, coordinates=None, near_null_space=None)
        if self.placement.workers:
            options = replace(options, callback=None, cluster=None, checkpoint=None)
        named = isinstance(options.partitioner, str)
        self._block_options = options if named else replace(options, partitioner="auto")
        name = options.partitioner if named else "given"
        session = Session(self._options, self.placement)
        try:
            # The work of a direct method lies in its separators, and not in proportion to the rows.
            speeds = session.speeds(run, 0.0 if self.direct else self._seconds)
            cut = partial(self.kind.partition, speeds=speeds, options=options)
            cutting = Cutting(name, cut, self.kind.whole_graph_entries, options.seed, speeds)
            ranges = self.distribution = source.distribution(cutting)
            if isinstance(ranges, Ranges) and source.profile is None and not self._plainly_fits(ranges, run):
                found = session.run(_estimate, lambda k: (ranges.sampler(k), self.kind), run)
                source.entries, needed = (sum(part) / len(found) for part in zip(*found, strict=True))
                remedy = "number the unknowns so that ranges of rows are good blocks" * (
                    needed > 2 * self.memory()
                )
                run.require_memory(needed + _ACTOR_BYTES * self.placement.workers, what, remedy)
        except BaseException:
            session.close()
            raise
        return session

    def _plainly_fits(self, ranges: Ranges, run: Run) -> bool:
        """Say whether no sample of the rows could raise the estimate of the memory beyond the limit."""
        return ranges.states_entries and _MOST_UNDERESTIMATE * self.memory() <= run.memory()

    def _install(self, run: Run, session: Session, same_pattern: bool) -> None:
        self._loaded = self._robust = False
        self.description = None
        owns_rows = session.blocks > 1 or not isinstance(self.source, InMemory)

        def inputs(k: int) -> _Installation:
            loader = self.distribution.loader(k)
            tabled = self._options.given & {"coordinates", "near_null_space"}
            hint = self._options.hint(self.source.size, self.distribution.nodes(k) if tabled else slice(0))
            return _Installation(loader, self.kind, self._block_options, owns_rows, same_pattern, hint)

        profiles, digests = zip(*session.prepare(_install, inputs, run), strict=True)
        self.source.profile = profiles[0]
        self.source.entries = profiles[0].entries
        self.digest = sum(digests) % 2**64
        self._loaded = True

    def update(self, source: InMemory, run: Run) -> None:
        """Take new values on the pattern of a matrix in memory, keeping the partition and any analysis."""
        self.source = source
        if self._session is not None:
            assert isinstance(self.distribution, Cutout)
            self.distribution.matrix = source.matrix
            self._install(run, self._session, same_pattern=self._loaded)

    def run(self, program: Program, inputs: Inputs, run: Run) -> list[Any]:
        """Run a program that works on each block's `resident`, and return the results in order."""
        session = self.load(run)
        # Blocks that are cut short in a set-up may disagree on how far it got, so they would start again.
        self._loaded = self._robust
        results = session.run(_hosted, lambda k: (program, inputs(k)), run)
        self._loaded = True
        _, self.description, self._robust = results[0]
        return [result for result, _, _ in results]

    def analyse(self, run: Run, flops: float = math.inf) -> Cost:
        """Predict a direct method's cost, giving up early beyond `flops` or the memory."""
        if self.cost.complete:
            return self.cost
        if not self.may_fit(run):
            self.cost = Cost(math.inf, self.memory(), complete=False)
        else:
            limit = CostLimit(flops, run.memory(), self._inverse, self._reused)
            self.cost = self.run(_analyse, lambda _: limit, run)[0]
        return self.cost

    def may_fit(self, run: Run) -> bool:
        """Say whether there is memory for a direct method's analysis."""
        return isinstance(self.source, InMemory) or self._loaded or self.memory() <= run.memory()

    def fits(self, run: Run) -> bool:
        """Say whether the analysis finished, and found that the memory is enough."""
        return self.cost.complete and self.cost.memory <= run.memory()

    def place(self, run: Run, remedy: str) -> None:
        """Analyse a direct method and refuse it if it does not fit, or move it to Ray if that pays."""
        if self._placed:
            return
        alone = self.analyse(run)
        if not self.fits(run):
            if self.placement.blocks > 1:
                remedy += f", or fewer blocks than {self.placement.blocks} with smaller cuts between them"
            needed = alone.memory if alone.memory > run.memory() else math.inf
            run.require_memory(needed, "exact elimination", remedy)
        here = self.placement
        seconds = alone.flops * (3 if self._inverse else 1) / FLOPS_PER_SECOND
        there = self._options.placement(seconds, self.source.size)
        if there.workers > here.workers:
            # The cuts between blocks constrain the order, which on some graphs costs more than cores save.
            self._move(there, run, alone.flops)
            if not self.fits(run) or self.cost.flops > alone.flops * math.sqrt(there.workers):
                self._move(here, run, math.inf)
        self._placed = True

    def _move(self, placement: Placement, run: Run, flops: float) -> None:
        self.close()
        self.placement = placement
        self.cost = Cost(complete=False)
        self.analyse(run, flops)

    def set_up(self, run: Run) -> None:
        """Set the method up, unless it is."""
        if not (self._loaded and self.description is not None):
            self.run(_set_up, lambda _: None, run)
