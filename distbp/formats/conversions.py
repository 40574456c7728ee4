"""How to convert the files that have no reader."""

_ARRAYS = "and save it with distbp.write_matrix or distbp.write_vector"
_WORKBOOK = "It is a workbook; save its sheet as CSV"
_FROM_R = (
    "In R, write a matrix with Matrix::writeMM, a vector with write.csv, or a network with bnlearn::write.bif"
)

_ADVICE = {
    ".tar .tgz .zip .7z .zst .z": "Unpack it, and name the file inside",
    ".xls .xlsx .ods .numbers": _WORKBOOK,
    ".h5 .hdf5 .h5ad .jld .jld2 .nc": f"Load the array with h5py, {_ARRAYS}",
    ".parquet .feather .arrow": f"Load it with pandas, {_ARRAYS}",
    ".pkl .pickle .pt": f"Pickles are never loaded, as they can run code. Load it yourself, {_ARRAYS}",
    ".rds .rda .rdata": _FROM_R,
    ".gml .graphml .gexf .edges .edgelist .el": (
        "Read the graph with networkx, and save networkx.adjacency_matrix(graph) with distbp.write_matrix"
    ),
    ".gal .gwt": "Read it with libpysal.io.open, and save the weights' .sparse with distbp.write_matrix",
    ".dsl .o3prm": "Convert it with pyAgrum: pyagrum.saveBN(pyagrum.loadBN(path), 'model.bif')",
    ".dsc": "Convert it in R: bnlearn::write.bif('model.bif', bnlearn::read.dsc(path))",
    ".dne .dnet .neta .erg": "Open it in GeNIe, and save it as .xdsl",
    ".hkb .oobn": "Open it in Hugin, and save the flat network as .net",
    ".cfn .wcnf .cnf": "Convert it with toulbar2: toulbar2 FILE -z=model.wcsp",
}
_BY_EXTENSION = {extension: advice for group, advice in _ADVICE.items() for extension in group.split()}

FOR_A_MATRIX = (
    "To convert another format, load it into a SciPy or NumPy array, and save that with distbp.write_matrix"
)
FOR_A_MODEL = (
    "To convert another format, load it with pgmpy or pyAgrum, or build a distbp.Model from its tables, and "
    "save that with distbp.write_model"
)


def advice_for(extension: str) -> str | None:
    """Return how to convert a file of a format that is known to have no reader."""
    return _BY_EXTENSION.get(extension)
