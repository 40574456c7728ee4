"""MATLAB's ``.mat`` files, through SciPy. The SuiteSparse collection keeps its arrays in a struct."""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import issparse

from distbp.errors import InputError
from distbp.formats.extensions import PathLike
from distbp.formats.files import reading


def read_mat(path: PathLike, name: str) -> Any:
    """Return the array that is called `name`, which is "A" or "b", or else the only one of its kind."""
    arrays = _arrays(path)
    fitting = [key for key, array in arrays.items() if (min(array.shape) > 1) == (name == "A")]
    if name not in arrays and "A" in arrays:
        raise InputError(f"{path} holds a matrix A, but no vector called {name}")
    if name not in arrays and len(arrays) != 1 and len(fitting) != 1:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'no array of numbers'}; call the one to read {name}, "
            "or save it alone"
        )
    array = arrays[name if name in arrays else (fitting or list(arrays))[0]]
    try:
        # Compiled code follows the indices without looking.
        if hasattr(array, "check_format"):
            array.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"{path} holds a damaged sparse matrix: {error}") from None
    return array


def _arrays(path: PathLike) -> dict[str, Any]:
    from scipy.io import loadmat

    with reading(path, text=False) as stream, warnings.catch_warnings(action="ignore"):
        try:
            variables = loadmat(stream, spmatrix=False)
        except MemoryError:
            raise
        except Exception as error:  # SciPy has no one kind of error for a damaged file
            cause = "it is of version 7.3" if isinstance(error, NotImplementedError) else error
            raise InputError(
                f"cannot read {path} as a MATLAB file: {cause}. In MATLAB or Octave, write it with "
                "save('A.mat', 'A', '-v7'). If it is PETSc's, name it .petsc"
            ) from None
    problem = variables.get("Problem")
    if isinstance(problem, np.ndarray) and problem.size == 1 and problem.dtype.names:
        variables = {name: problem[name].item() for name in problem.dtype.names if name in ("A", "b")}
    return {
        name: value
        for name, value in variables.items()
        if (issparse(value) or isinstance(value, np.ndarray))
        and value.dtype.kind in "biufc"
        and not name.startswith("__")
    }
