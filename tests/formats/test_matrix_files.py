import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from distbp import InputError, read_matrix, read_partition, read_vector, write_matrix, write_vector
from distbp.formats import matrix_market

BANNER = "%%MatrixMarket matrix coordinate real symmetric\n"
CLEAN = BANNER + "3 3 4\n1 1 4.5\n2 1 -1\n2 2 3\n3 3 2e3\n"
FLOATS = st.floats(allow_nan=False, allow_infinity=False)


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().rstrip(),
        "\n" + CLEAN.replace(" ", "\t").replace("\n", " \n\n"),
        CLEAN.replace("\n", "\n% Größe\n").replace("-1", "-1 % note"),
        CLEAN.replace("\n", "\n% Größe\n").encode("latin-1"),
        CLEAN.replace("4.5", "0.45D+01"),
        CLEAN.replace("2 1 -1", "1 2 -1"),
        CLEAN.replace("3 3 4", "3 3 5").replace("2 2 3", "2 2 1\n2 2 2"),
        "%%MatrixMarket matrix array real symmetric\n3 3\n4.5\n-1\n0\n3\n0\n2000\n",
    ],
)
def test_ordinary_matrix_files(tmp_path, content):
    A = read_matrix(saved(tmp_path, "my mätrix.MTX", content))
    assert isinstance(A, sp.csr_array)
    assert A.toarray().tolist() == [[4.5, -1, 0], [-1, 3, 0], [0, 0, 2000]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4.5", "4,5"), "line 3: '4,5' is not a finite number"),
        (CLEAN.replace("3 3 4", "3 3 5") + "1 2 -1\n", r"line 7: both \(1, 2\) and \(2, 1\)"),
        (CLEAN.replace("2 1 -1", "2 0 -1"), "line 4: column 0 does not exist"),
        (CLEAN.replace("2 1 -1", "4 1 -1"), "line 4: row 4 does not exist"),
        (CLEAN.replace("2 1 -1", "1.5 1 -1"), "line 4: row 1.5 does not exist"),
        (CLEAN.replace("2 1 -1\n2", "2 1\n-1 2"), "line 4: expected 3 numbers"),
        (CLEAN.replace("real", "integer"), "line 3: the header says 'integer'"),
        (CLEAN.replace("real", "pattern"), "line 3: expected 2 numbers"),
        (CLEAN.replace("symmetric", "symetric"), "line 1: expected general or symmetric"),
        (CLEAN.replace("3 3 2e3\n", ""), "line 2: 4 entries are declared, but the file ends after 3"),
        (CLEAN + "3 2 1\n", "line 7: there are more than the 4 entries"),
        (CLEAN.replace("3 3 4", "3 3 99999999999"), "line 2: the header claims"),
        (CLEAN.replace("3 3 4", "2000000000 2000000000 4"), "line 2: a side of 2,000,000,000"),
        (CLEAN.replace("3 3 4", "3 4 4"), "must be square"),
        (CLEAN.removeprefix(BANNER), "line 1: expected '%%MatrixMarket"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
        (gzip.compress(CLEAN.encode(), mtime=0), "not named .gz"),
        ("", "is empty"),
    ],
)
def test_damaged_matrix_files_name_cause_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_matrix(saved(tmp_path, "A.mtx", content))


def test_pieces_join_up_and_keep_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix_market, "PIECE", 64)
    lines = [BANNER, "200 200 200\n"] + [f"{k} {k} {k / 7}\n" for k in range(1, 201)]
    assert np.array_equal(
        read_matrix(saved(tmp_path, "A.mtx", "".join(lines))).diagonal(), np.arange(1, 201) / 7
    )
    lines[149] = "5 5 x\n"
    with pytest.raises(InputError, match="line 150:"):
        read_matrix(saved(tmp_path, "A.mtx", "".join(lines)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_every_symmetry_as_scipy_writes_it(tmp_path, sparse, symmetry):
    M = np.random.default_rng(0).normal(size=(4, 4, 2)) @ [1, 1j]
    M = {"general": M[:3].real, "symmetric": M + M.T, "skew-symmetric": (M - M.T).real}.get(
        symmetry, M + M.conj().T
    )
    scipy.io.mmwrite(tmp_path / "A.mtx", sp.coo_array(M) if sparse else M, symmetry=symmetry)
    assert np.array_equal(read_matrix(tmp_path / "A.mtx").toarray(), M)


def test_public_matrices_read_as_scipy_reads_them(data):
    paths = sorted(data.glob("matrices/*/*.mtx*"))
    assert paths
    for path in paths:
        assert (read_matrix(path) != sp.csr_array(scipy.io.mmread(path))).nnz == 0, path


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2), elements=FLOATS),
    st.sampled_from(["mtx", "mtx.gz", "npz"]),
)
def test_matrices_round_trip(tmp_path_factory, M, kind):
    path = tmp_path_factory.getbasetemp() / f"round-trip.{kind}"
    write_matrix(path, sp.csr_array(M))
    assert np.array_equal(read_matrix(path).toarray(), M)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    arrays(float, array_shapes(max_dims=2, min_side=2), elements=FLOATS),
    st.sampled_from(["mtx", "npy", "txt", "csv", "tsv", "json", "csv.gz"]),
)
def test_vectors_round_trip(tmp_path_factory, x, kind):
    path = tmp_path_factory.getbasetemp() / f"round-trip.{kind}"
    write_vector(path, x)
    assert np.array_equal(read_vector(path), x)


def test_damaged_binary_files_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    )
    saved(tmp_path, "huge.npy", header.getvalue())
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("A.npy", header.getvalue())
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    np.savez(tmp_path / "wild.npz", format="csr", shape=[2, 2], data=[1.0], indices=[7], indptr=[0, 1, 1])
    saved(tmp_path, "cut.mtx.gz", gzip.compress(CLEAN.encode())[:-12])
    saved(tmp_path, "text.npz", CLEAN)
    causes = {
        "huge.npy": "more than the file holds",
        "huge.npz": "more than the file holds",
        "objects.npy": "pickled",
        "wild.npz": "indices must be",
        "cut.mtx.gz": "cut short",
        "text.npz": "not a sound NumPy file",
        "absent.mtx": "No such file",
        "A.xyz": "follows the extension",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_matrix(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "1.5\n-2\n300\n",
        "1.5 -2 3e2",
        "1.5,-2,300\n",
        "\ufeffLoad (kN)\r\n1.5\r\n\r\n-2\r\n300\r\n",
        "# a note\n1.5 # first\n\t-2\n% another\n3D2\n",
        'Run 3 of 2026\n\n"b"\n"1.5"\n"-2"\n"300"\n',
        "Case 7\nb\n1.5\n-2\n300\n",
        "Wärme\n1,5\n-2\n300\n",
        '"b"\n"1,5"\n-2\n300\n',
        "sep=;\nnode;b\n1;1,5\n2;-2\n3;300\n;\n",
        "b,,\n1.5,,\n-2,,\n300,,\n,,\n",
        ",,\n,b,\n,1.5,\n,-2,\n,300,\n",
        ",0\n0,1.5\n1,-2\n2,300\n",
        '"","x"\n"1",1.5\n"2",-2\n"3",300\n',
        'b,note,node\n(kN),,\n1.5,checked,1\n-2,,2\n300,"a, b",3\n',
        "node b\n0 1.5\n1 -2\n2 300\n",
        "place\tb\nNew York\t1.5\nZürich\t-2\nRome\t300\n",
        "place,b\nNew York,1.5\nZürich,-2\nRome,300\n",
    ],
)
def test_ordinary_vector_files(tmp_path, content):
    assert read_vector(saved(tmp_path, "b ü.CSV", content)).tolist() == [1.5, -2, 300]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5\n2,25\n", "line 1: '1,5' could be one number with a decimal comma or two"),
        ("b\n1,234\n2,500\n", "line 2: '1,234' is ambiguous"),
        ('b\n"1,234.5"\n2\n', "line 2: '1,234.5' is ambiguous"),
        ("b\n1.5x\n2\n", "line 2: '1.5x' is not"),
        ("b\nN/A\n2\n", "line 2: 'N/A' is not"),
        ("b\n1\n#DIV/0!\n2\n", "line 3: '#DIV/0!' is not"),
        ("b\n1\n50%\n", "line 3: '50%' is not"),
        ("b\n1 234\n2 345\n", "line 2: .*the header names 1"),
        ("b\n1\n2\nTotal\n", "line 4: 'Total' is not"),
        ("a,b,c\n1.5,,2\n", "line 2: cell 2 is empty"),
        ("a\tb\tc\n1.5\t\t2\n\t3\t4\n", "line 2: cell 2 is empty"),
        ("1.5 2\n3\n", "line 2: expected 2 numbers"),
        ("node,b\n0,1.5\n2,7\n1,3\n", "line 3: the rows' numbers"),
        ("1 0.5\n2 0.7\n3 0.1\n", "line 1: the first column counts the rows"),
        ("place,b\nRome,1\nOslo,2\nTotal,3\n", "line 4: the row 'total'"),
        ("place,b\nOslo,2\nRome,about 1\n", "line 3: 'about 1' is not"),
        ("node,b\n0,\n1,\n", "line 2: cell 2 is empty"),
        ("b\n1.#INF\n2\n", "line 2: '#INF' is not"),
        ("b\n", "holds no numbers"),
    ],
)
def test_doubtful_vector_files_name_cause_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_vector(saved(tmp_path, "b.csv", content))


def test_a_sparse_column_is_a_vector(tmp_path):
    path = saved(tmp_path, "b.mtx", BANNER.replace("symmetric", "general") + "3 1 1\n2 1 7\n")
    assert read_vector(path).tolist() == [0, 7, 0]


def test_partitions(tmp_path):
    write_vector(tmp_path / "parts.txt", np.array([0, 2, 1]))
    assert (tmp_path / "parts.txt").read_text() == "0\n2\n1\n"
    assert read_partition(tmp_path / "parts.txt").tolist() == [0, 2, 1]
    with pytest.raises(InputError, match=r"line 4: the block of node 1 is 0\.5"):
        read_partition(saved(tmp_path, "parts.csv", "node,block\n0,1\n\n1,0.5\n"))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = saved(tmp_path, "x.mtx", "old")
    monkeypatch.setattr(matrix_market, "number_lines", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_vector(path, [1.0])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("x.mtx", "old")]


@pytest.mark.parametrize("write", [write_vector, write_matrix])
@pytest.mark.parametrize(
    ("values", "cause"), [([[1], [2, 3]], "differ"), (np.ma.masked_equal([[1, 2]], 2), "masked")]
)
def test_ragged_and_masked_arrays_are_not_written(tmp_path, write, values, cause):
    with pytest.raises(InputError, match=cause):
        write(tmp_path / "x.mtx", values)
