"""Discrete models, by extension."""

from distbp.discrete.model import Model
from distbp.formats.bif import read_bif
from distbp.formats.extensions import MODEL, PathLike, checked_extension
from distbp.formats.uai import read_uai, write_uai
from distbp.formats.xmlbif import read_xmlbif


def read_model(path: PathLike) -> Model:
    """Read a model from ``.uai``, ``.bif``, or XMLBIF (``.xmlbif``, ``.bifxml``, ``.xml``), plain or ``.gz``.

    Variables and states are numbered in the order of their declaration. Tables are never renormalised.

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
    return {".uai": read_uai, ".bif": read_bif}.get(checked_extension(path, MODEL), read_xmlbif)(path)


def write_model(path: PathLike, model: Model) -> None:
    """Write a model as ``.uai`` or ``.uai.gz``, atomically and at full precision. UAI has no names."""
    checked_extension(path, (".uai",))
    write_uai(path, model)
