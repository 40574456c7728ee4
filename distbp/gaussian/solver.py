"""`solve` and `Solver`: the public way to solve A x = b."""

import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from distbp.errors import InputError
from distbp.gaussian.choice import Choice
from distbp.gaussian.conditioning import Conditioned
from distbp.gaussian.matrix import Matrix, Vector
from distbp.gaussian.method import Method
from distbp.gaussian.options import SolveOptions, driver_memory
from distbp.gaussian.refinement import Answer, refine
from distbp.gaussian.result import FLOAT64_LIMIT, SolveResult, concluded
from distbp.gaussian.sharded.sources import as_source
from distbp.gaussian.validation import check_matrix, check_vectors, on_pattern, with_stored_zeros
from distbp.resources import format_bytes
from distbp.results import Reason
from distbp.runtime.checkpoint import fingerprint
from distbp.runtime.run import Run

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

# From the mildest to the gravest.
_REASONS = (
    Reason.CONVERGED,
    FLOAT64_LIMIT,
    Reason.STALLED,
    Reason.MAXITER,
    Reason.DIVERGED,
    Reason.TIME_LIMIT,
    Reason.INTERRUPTED,
)


def solve(A: Any, b: Any = None, *, x0: Any = None, **options: Any) -> SolveResult:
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
    method : {"auto", "min-sum", "multilevel", "exact", "jacobi", "gauss-seidel"}
        "auto" chooses between multilevel and exact, and switches if progress is slow. It takes min-sum when
        an option asks for what only min-sum has.
    rtol, atol : float
        The tolerances; 1e-8 and 0 by default.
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
        With a source of rows as `A`, a folder in which the solution stays, as a `ShardedVector`. `gather`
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
    if source := as_source(A):
        from distbp.gaussian.sharded.solver import solve_source

        return solve_source(source, b, x0, options, solve)
    if b is None:
        raise InputError(
            "b is missing; only a gallery problem, a RowSource or a folder of shards brings its own"
        )
    settings = SolveOptions.parse(options)
    matrix = check_matrix(A)
    b, x0 = _check_system(matrix, b, x0, settings)
    with (
        Run(settings, system_fingerprint(matrix, b)) as run,
        closing(Choice(Conditioned(matrix), settings, b.size // len(b))) as choice,
    ):
        return solve_columns(choice, b, x0, run)


class Solver:
    """Set up once for a matrix, and solve for many right-hand sides.

    Use it in a ``with`` block, or call `close`, to free its actors. Calls from several threads take turns.

    Parameters
    ----------
    A : sparse matrix or array_like
        As for `solve`. The solver keeps a copy.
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
        self.options = SolveOptions.parse(options)
        matrix = with_stored_zeros(check_matrix(A, copy=True), A)
        self.shape = (matrix.size, matrix.size)
        self._closed = False
        self._turn = threading.RLock()  # Calls share the blocks' work vectors.
        with Run(self.options) as run:
            self._choice = Choice(Conditioned(matrix), self.options)
            try:
                self._choice.set_up(run)
            except BaseException:
                self.close()
                raise

    @property
    def method(self) -> str:
        """The name of the method in use."""
        with self._turn:
            return self._choice.method.name

    def solve(self, b: Any, x0: Any = None) -> SolveResult:
        """Solve for one right-hand side, or one in each column, starting from `x0`. See `distbp.solve`."""
        with self._turn:
            matrix = self._open().conditioned.original
            b, x0 = _check_system(matrix, b, x0, self.options)
            with Run(self.options, system_fingerprint(matrix, b)) as run:
                return solve_columns(self._choice, b, x0, run)

    def update(self, A: Any) -> None:
        """Take new values on the same pattern, without partitioning or ordering again.

        Raises
        ------
        InputError
            If `A` has an entry where the first matrix stored none. A stored zero counts as an entry.
        """
        with self._turn, Run(self.options) as run:
            choice = self._open()
            matrix = on_pattern(check_matrix(A, copy=True), choice.conditioned.original)
            choice.update(Conditioned(matrix), run)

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

        with self._turn:
            method = self._open().lent or self._choice.method
            if type(method).precondition is Method.precondition:
                raise InputError(f"method {method.name!r} has no preconditioner; use 'multilevel' or 'exact'")
            self._choice.lent = method

        def apply(r: Any) -> Vector:
            if np.iscomplexobj(r):
                return apply(r.real) + 1j * apply(r.imag)
            with self._turn:
                self._open().set_up(run := Run(self.options))
                inverse = partial(method.precondition, run=run)
                return self._choice.conditioned.invert(method.matrix, inverse, np.ravel(r))

        return LinearOperator(self.shape, matvec=apply, rmatvec=apply, dtype=np.float64)

    def close(self) -> None:
        """Free the blocks, and stop Ray if this solver started it. A call in another thread ends first."""
        with self._turn:
            self._closed = True
            self._choice.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._turn:
            method = self._choice.method
            workers, blocks = method.session.placement
            head = (
                f"Solver(method={method.name!r}, unknowns={self.shape[0]}, entries={method.matrix.nnz}, "
                f"blocks={blocks}, workers={workers})"
            )
            return head if self._closed else f"{head}\n{method.describe()}"

    def _open(self) -> Choice:
        if self._closed:
            raise InputError("this Solver is closed")
        return self._choice


def _check_system(matrix: Matrix, b: Any, x0: Any, options: SolveOptions) -> tuple[Vector, Vector | None]:
    b = check_vectors(b, matrix.size, "b")
    if not b.size:
        raise InputError("b has no columns")
    if b.size > matrix.size:
        options.reject("checkpoint", because="to several right-hand sides at once")
        # The columns are kept until they are stacked.
        if 2 * b.nbytes > driver_memory(options):
            raise InputError(
                f"the solutions alone need about {format_bytes(2 * b.nbytes)} of memory, but only "
                f"{format_bytes(driver_memory(options))} are allowed; give a Solver fewer columns at a time"
            )
    if x0 is not None:
        x0 = check_vectors(x0, matrix.size, "x0")
        if x0.size != b.size:
            raise InputError(f"x0 has shape {x0.shape}, but b has shape {b.shape}")
    return b, x0


def system_fingerprint(matrix: Matrix, b: Vector) -> Callable[[], str]:
    """Return what computes the name of a system in its checkpoint. Stored zeros make no difference to it."""

    def digest() -> str:
        rows = matrix.given or (matrix if matrix.rows.data.all() else check_matrix(matrix.to_scipy())).rows
        return fingerprint("linear system", *rows, b.ravel())

    return digest


def solve_columns(choice: Choice, b: Vector, x0: Vector | None, run: Run) -> SolveResult:
    """Solve for each column of a checked `b`, and return the result or raise with it."""
    columns = b.reshape(len(b), -1).T
    starts = [None] * len(columns) if x0 is None else x0.reshape(len(b), -1).T
    answers = [refine(choice, column, start, run) for column, start in zip(columns, starts, strict=True)]
    worst: Answer = max(answers, key=lambda answer: (_REASONS.index(answer.reason), answer.residual))
    x = answers[0].x.reshape(b.shape) if len(answers) == 1 else np.column_stack([a.x for a in answers])
    result = SolveResult(
        x=x,
        converged=worst.reason == Reason.CONVERGED,
        reason=str(worst.reason),
        residual=max(answer.residual for answer in answers),
        iterations=max(answer.iterations for answer in answers),
        method=choice.method.name,
        c=worst.settings.get("c"),
        damping=worst.settings.get("damping"),
        switched_from=choice.switched_from,
        **run.account(),
    )
    return concluded(run.deliver(result), worst.error, choice.options, worst.settings.get("remedy"))
