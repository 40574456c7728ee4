"""`solve` and `Solver`: the public way to solve A x = b."""

from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.driver import Driver
from distbp.gaussian.matrix.checks import check_vectors, on_pattern
from distbp.gaussian.matrix.readers import Output
from distbp.gaussian.matrix.rows import Vector
from distbp.gaussian.matrix.sources import InMemory, Source, source_of
from distbp.gaussian.options import SolveOptions
from distbp.gaussian.result import SolveResult, concluded
from distbp.options import check_flag, check_number
from distbp.runtime.run import Reusable, Run

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

    from distbp.gaussian.variances.options import Variances
    from distbp.gaussian.variances.queries import FieldQueries


def solve(
    A: Any, b: Any = None, *, x0: Any = None, output: Any = None, gather: bool | None = None, **options: Any
) -> SolveResult:
    """Solve A x = b for a symmetric positive definite A; that is, minimise x'Ax/2 - b'x.

    A run has converged when the true residual r = b - A x has both ``|r| <= rtol |b|`` and
    ``|r / D| <= rtol |b / D|``, where D is the diagonal of A, and the estimated relative error of x is
    below ``1000 rtol``; or else when ``|r| <= atol``.

    Parameters
    ----------
    A : sparse matrix or array_like
        Any SciPy sparse format, or a dense array. A singular A will do if the system is consistent.
        A gallery problem, a `RowSource` or a folder of row shards is read by the blocks, and has its own b.
    b : array_like
        One right-hand side, or one in each column.
    x0 : array_like, optional
        Where to start, in the shape of `b`.
    method : {"auto", "min-sum", "multilevel", "async-multilevel", "exact", "jacobi", "gauss-seidel"}
        "auto" chooses between multilevel and exact, and switches if progress is slow. It takes min-sum when
        an option asks for what only min-sum has. Under "async", it and "multilevel" take "async-multilevel".
    rtol, atol : float
        The tolerances; 1e-8 and 0 by default.
    block_size : int
        The unknowns of a node, which lie side by side. By default it is found from the matrix.
    coordinates : array_like or callable
        The position of each node, one a row, from which an elastic body's rotations follow. A function is
        called on the blocks with an array of node numbers.
    near_null_space : array_like
        Instead, any vectors of little energy, one a column.
    c : float, sparse matrix or "auto"
        The edge weight of the reweighted messages. Min-sum takes any number but zero, or one for each edge.
    sweep : {"sequential", "parallel", "residual"}
        The order of min-sum's updates inside a block.
    damping : float
        The weight of the old message. With neither `c` nor `damping`, min-sum chooses stable ones.
    schedule : {"sync", "async"}
        Whether blocks wait for each other. Under "async", `max_staleness` bounds one's lead in sweeps.
    workers : int
        Ray actors, or 0 for this process. By default Ray starts only when that pays. `cluster` takes a
        `Cluster` of warm actors instead.
    blocks : int
        The number of blocks. `partitioner` is a name or a block number for each node, and `grid` the shape
        that the "geometric" partitioner needs.
    maxiter, time_limit, memory_limit : number
        Budgets, in iterations, seconds and bytes.
    checkpoint : path
        A file that keeps the best state, and from which the same call resumes.
    callback : callable
        Gets the ``iteration``, ``residual`` and ``seconds`` of each check. Returning True stops the run.
    progress : bool
        Show a progress bar on a terminal.
    seed : int
        Seeds the partitioner. `delays` injects seeded stalls; see `Delays`.
    output : path
        A folder in which the solution stays, as a `ShardedVector`. `gather`
        says whether to return it as an array too; by default, only if there is no `output`.

    Returns
    -------
    SolveResult

    Raises
    ------
    InputError
        If an argument is wrong, A is indefinite, or the system has no solution.
    NotConvergedError
        If the run diverged or ran out of budget. Its ``result`` holds the best iterate.

    Warns
    -----
    RuntimeWarning
        If x is as accurate as float64 allows, but short of `rtol`.

    Examples
    --------
    >>> r = solve([[2, -1], [-1, 2]], [0, 3], method="min-sum")
    >>> r.x, r.converged
    (array([1., 2.]), True)
    """
    settings = SolveOptions.for_matrix(A, options)
    with Run(settings) as run:
        source = source_of(A, run)
        b, x0 = _checked(source, b, x0)
        with closing(Driver(source, settings, 1 if b is None else b.size // len(b))) as driver:
            return _solve(driver, b, x0, output, gather, run)


class Solver(Reusable):
    """Set up once for a matrix, and solve for many right-hand sides.

    Use it in a ``with`` block, or call `close`, to free its actors. Calls from several threads take turns.

    Parameters
    ----------
    A : sparse matrix or array_like
        As for `solve`, a source of rows too. The solver keeps a copy of a matrix.
    **options
        The options of `solve`. `maxiter` and `time_limit` apply to each call.

    Examples
    --------
    >>> with Solver([[4, 1], [1, 3]]) as solver:
    ...     first = solver.solve([5, 4]).x
    ...     solver.update([[8, 2], [2, 6]])
    ...     second = solver.solve([5, 4], x0=first).x
    >>> first.round(6), second.round(6)
    (array([1., 1.]), array([0.5, 0.5]))
    """

    def __init__(self, A: Any, **options: Any) -> None:
        super().__init__()
        self.options = SolveOptions.for_matrix(A, options)
        self._queries: FieldQueries | None = None
        self._seeds = np.random.default_rng(self.options.seed)
        try:
            with self._run(self.options) as run:
                source = source_of(A, run, zeros=True, copy=True)
                self.shape = (source.size, source.size)
                driver = Driver(source, self.options, reused=self.options.method == "exact")
                self._driver = self._exits.enter_context(closing(driver))
                self._driver.set_up(run)
        except BaseException:
            self.close()
            raise

    @property
    def method(self) -> str:
        """The name of the method in use."""
        with self._lock:
            return self._driver.active.name

    def solve(
        self,
        b: Any = None,
        x0: Any = None,
        *,
        rtol: float | None = None,
        output: Any = None,
        gather: bool | None = None,
    ) -> SolveResult:
        """Solve for one right-hand side, or one in each column, starting from `x0`. See `distbp.solve`.

        An `rtol` replaces the solver's own for this call.
        """
        with self._run(self.options if rtol is None else replace(self.options, rtol=rtol)) as run:
            return _solve(self._driver, *_checked(self._driver.source, b, x0), output, gather, run)

    def log_det(self) -> float:
        """Return the natural logarithm of the determinant of A.

        This, `variances`, `sample` and `trace` are exact, and share one factorisation with `solve`. Under
        ``method="auto"`` the first of them switches the solver to "exact".

        Raises
        ------
        InputError
            If A is singular, the factor does not fit in memory, or an iterative method was asked for.

        Examples
        --------
        >>> with Solver([[2, -1], [-1, 2]]) as solver:
        ...     round(solver.log_det(), 4), round(solver.trace([[1, 0], [0, 1]]), 4)
        (1.0986, 1.3333)
        """
        with self._run(self.options) as run:
            return self._field(run).log_det(run)

    def variances(self, *, covariances: bool = False) -> "Variances":
        """Return the diagonal of the inverse of A, as the `values` of what `distbp.variances` returns."""
        check_flag("covariances", covariances)
        with self._run(replace(self.options, checkpoint=None)) as run:
            return self._field(run).variances(covariances, run)

    def sample(self, count: int, seed: int | None = None) -> Vector:
        """Return `count` draws with mean zero and precision A, one in each row.

        The same `seed` and blocks give the same draws. Without one, each call gives new ones, in a sequence
        that the solver's own `seed` fixes.
        """
        check_number("count", count, 1, whole=True)
        check_number("seed", seed, 0, whole=True)
        with self._run(self.options) as run:
            seed = int(self._seeds.integers(2**63) if seed is None else seed)
            return self._field(run).sample(int(count), seed, run)

    def trace(self, dA: Any) -> float:
        """Return the trace of A^-1 dA, which is the derivative of `log_det` in the direction `dA`.

        `dA` may have entries wherever A stores one. All traces until the next `update` share one inversion.
        """
        with self._run(self.options) as run:
            return self._field(run).trace(dA, run)

    def _field(self, run: Run) -> "FieldQueries":
        if self._queries is None:
            from distbp.gaussian.variances.queries import FieldQueries

            self._queries = FieldQueries(self._driver.factor(run), run)
        return self._queries

    def update(self, A: Any) -> None:
        """Take new values on the same pattern, without partitioning or ordering again.

        Where the blocks read their own rows, before or now, they start afresh instead.

        Raises
        ------
        InputError
            If `A` has an entry where the first matrix stored none. A stored zero counts as an entry.
        """
        with self._run(self.options) as run:
            old = self._driver.source
            source = source_of(A, run, zeros=not isinstance(old, InMemory), copy=True)
            if source.size != old.size:
                raise InputError(f"the new matrix has {source.size} rows, but the solver's has {old.size}")
            if isinstance(old, InMemory) and isinstance(source, InMemory):
                source = InMemory(on_pattern(source.matrix, old.matrix), source.b)
            self._queries = None
            self._driver.update(source, run)

    def aspreconditioner(self) -> "LinearOperator":
        """Return a fixed, symmetric, positive definite approximation of the inverse of A.

        It serves SciPy's ``cg``, ``minres`` and ``lobpcg`` while the solver is open, and follows `update`.

        Examples
        --------
        >>> from scipy.sparse.linalg import cg
        >>> import numpy as np
        >>> A = np.array([[4.0, 1], [1, 3]])
        >>> cg(A, np.array([5.0, 4]), M=Solver(A).aspreconditioner())[0].round(6)
        array([1., 1.])
        """
        from scipy.sparse.linalg import LinearOperator

        with self._run(self.options):
            self._driver.lend()

        def apply(r: Any) -> Vector:
            if np.iscomplexobj(r):
                return apply(r.real) + 1j * apply(r.imag)
            with self._run(self.options) as run:
                return self._driver.precondition(np.asarray(r, np.float64).ravel(), run)

        return LinearOperator(self.shape, matvec=apply, rmatvec=apply, dtype=np.float64)

    def __repr__(self) -> str:
        with self._lock:
            active = self._driver.active
            head = (
                f"Solver(method={active.name!r}, unknowns={self.shape[0]}, entries={active.source.entries}, "
                f"blocks={active.placement.blocks}, workers={active.placement.workers})"
            )
            return head if self._closed or not active.description else f"{head}\n{active.description}"


def _checked(source: Source, b: Any, x0: Any) -> tuple[Vector | None, Vector | None]:
    if b is not None:
        b = check_vectors(b, source.size, "b")
        if not b.size:
            raise InputError("b has no columns")
    elif isinstance(source, InMemory) and source.b is None:
        raise InputError(
            "b is missing; only a gallery problem, a RowSource or a folder of shards brings its own"
        )
    if x0 is not None:
        x0 = check_vectors(x0, source.size, "x0")
        shape = (source.size,) if b is None else b.shape
        if x0.size != np.prod(shape):
            raise InputError(f"x0 has shape {x0.shape}, but b has shape {shape}")
    return b, x0


def _solve(
    driver: Driver, b: Vector | None, x0: Vector | None, output: Output | None, gather: bool | None, run: Run
) -> SolveResult:
    size = driver.source.size
    shape = (size,) if b is None else b.shape
    gather = output is None if gather is None else gather
    check_flag("gather", gather)
    columns = 1 if b is None else b.size // size
    if columns > 1:
        run.options.reject("checkpoint", because="to several right-hand sides at once")
        if output is not None:
            raise InputError("a folder of shards takes the solution for one right-hand side")
    if gather and (columns > 1 or not isinstance(driver.source, InMemory)):
        remedy = "give a Solver fewer columns at a time" if columns > 1 else "give output= instead"
        run.require_memory(16 * size * columns, "gathering the solutions alone", remedy, driver=True)
    driver.resume(b, run)
    b, x0 = (None if v is None else v.reshape(size, columns) for v in (b, x0))
    outcome = driver.solve(b, x0, run, output, gather)
    return concluded(outcome._replace(x=outcome.x.reshape(shape)) if gather else outcome, driver, run)
