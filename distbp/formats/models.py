"""Discrete models, by extension."""

from distbp.discrete.model.adapters import as_model
from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.bif import read_bif
from distbp.formats.bif_writer import write_bif
from distbp.formats.extensions import MODEL, TABLE_ORDERS, PathLike, checked_extension
from distbp.formats.hugin import read_hugin
from distbp.formats.uai import read_uai, write_uai
from distbp.formats.wcsp import read_wcsp
from distbp.formats.xdsl import read_xdsl
from distbp.formats.xmlbif import read_xmlbif
from distbp.options import check_choice


def read_model(path: PathLike, *, table_order: str | None = None) -> Model:
    """Read a model from ``.uai``, ``.bif``, XMLBIF, Hugin's ``.net`` or GeNIe's ``.xdsl``, also compressed.

    Variables and states are numbered in the order of their declaration. Only Hugin's tables are normalised.
    A ``.wcsp`` file of plain tables gives a model whose energy is its cost.

    Parameters
    ----------
    table_order
        Who ordered the tables of a UAI or XDSL file: "standard", "pgmpy" or "pyagrum". By default the
        standard, and a file that shows signs of another order is refused.

    Raises
    ------
    InputError
        If the file is damaged or ambiguous. The message names the cause and the line.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_model(f"{folder}/coin.uai", Model([2], [([0], [0.4, 0.6])]))
    ...     read_model(f"{folder}/coin.uai").table(0).tolist()
    [0.4, 0.6]
    """
    kind = checked_extension(path, MODEL)
    if table_order is not None:
        check_choice("table_order", table_order, TABLE_ORDERS)
        if kind not in (".uai", ".xdsl"):
            raise InputError(f"{path}: a table order applies only to a .uai file or an .xdsl file")
    if kind == ".wcsp":
        return read_wcsp(path)
    if kind == ".uai":
        return read_uai(path, table_order)
    if kind == ".xdsl":
        return read_xdsl(path, table_order)
    return {".bif": read_bif, ".net": read_hugin}.get(kind, read_xmlbif)(path)


def write_model(path: PathLike, model: Model) -> None:
    """Write a model atomically and at full precision: as ``.uai``, or with its names as ``.bif``.

    BIF holds only Bayesian networks. A network of pgmpy or pyAgrum will do as the model.
    """
    kind, model = checked_extension(path, (".uai", ".bif")), as_model(model)
    model.require_probabilities(f"a {kind} file")
    (write_uai if kind == ".uai" else write_bif)(path, model)
