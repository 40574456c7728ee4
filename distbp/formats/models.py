"""Discrete models, by extension."""

from distbp.discrete.model.network import Model
from distbp.errors import InputError
from distbp.formats.bif import read_bif
from distbp.formats.extensions import MODEL, TABLE_ORDERS, PathLike, checked_extension
from distbp.formats.uai import read_uai, write_uai
from distbp.formats.wcsp import read_wcsp
from distbp.formats.xmlbif import read_xmlbif
from distbp.options import check_choice


def read_model(path: PathLike, *, table_order: str | None = None) -> Model:
    """Read a model from ``.uai``, ``.bif``, or XMLBIF (``.xmlbif``, ``.bifxml``, ``.xml``), plain or ``.gz``.

    Variables and states are numbered in the order of their declaration. Tables are never renormalised.
    A ``.wcsp`` file of plain tables gives a model whose energy is its cost.

    Parameters
    ----------
    table_order
        Who ordered the tables of a UAI file: "standard", "pgmpy" or "pyagrum". By default the standard,
        and a file that shows signs of the other two is refused.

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
        if kind != ".uai":
            raise InputError(f"{path}: a table order applies only to a .uai file")
    if kind == ".wcsp":
        return read_wcsp(path)
    if kind == ".uai":
        return read_uai(path, table_order)
    return read_bif(path) if kind == ".bif" else read_xmlbif(path)


def write_model(path: PathLike, model: Model) -> None:
    """Write a model as ``.uai`` or ``.uai.gz``, atomically and at full precision. UAI has no names."""
    checked_extension(path, (".uai",))
    model.require_probabilities("a UAI file")
    write_uai(path, model)
