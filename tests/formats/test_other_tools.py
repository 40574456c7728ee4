"""Files as other tools write them: made by the tools themselves, where they are at hand."""

import bz2
import lzma
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import distbp
from distbp import InputError, Model, read_matrix, read_model, read_vector, write_model

A = np.array([[4.5, -1, 0], [-1, 3, 0], [0, 0, 2e-100]])
PATH = [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]

# Fields that touch, a right-hand side, and Fortran's spellings of an exponent.
RSA = """A symmetric matrix                                                      KEY
             5             1             1             2             1
RSA                        3             3             4             0
(4I1)           (4I1)           (1P,3D10.3)         (3F4.1)
F                          1             0
1345
1223
 4.500D+00-1.000D+00 3.000E 00
 2.000-100
 1.0 2.0 3.0
"""
NET = """net { name = "a {net}; 5%"; }  % a comment with a "
discrete node grade { label = ""; states = ("low" "so \\"so\\"" "high"); position = (1 2); }
node n { subtype = number; states = ("" ""); state_values = (10 20); }
potential (n | grade) {
  data = ((0.9 0.1)  % low
          (3 1)
          (0.5 0.5));
  experience = (1 1 1);
}
potential ( grade | ) { data = ( 0.2 0.3 0.5 ); }
"""
XDSL = """<?xml version="1.0" encoding="ISO-8859-1"?>
<smile version="1.0" id="n"><nodes>
<cpt id="x"><state id="a"/><state id="b"/><state id="c"/><probabilities>.2 .3 .5</probabilities></cpt>
<deterministic id="y"><state id="no"/><state id="yes"/><parents>x</parents>
<resultingstates>yes no yes</resultingstates></deterministic>
</nodes><extensions><genie><node id="x"><name>X</name></node></genie></extensions></smile>
"""


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def petsc(integer="i", scalar="d"):
    matrix = sp.csr_array(np.triu(A).astype(np.float32) + np.eye(3))
    head = [1211216, 3, 3, matrix.nnz, *np.diff(matrix.indptr), *matrix.indices]
    layout = f">{len(head)}{integer}{matrix.nnz}{scalar}2{integer}3{scalar}"
    return matrix.toarray(), struct.pack(layout, *head, *matrix.data, 1211214, 3, 1, 0, 2.5)


@pytest.mark.parametrize(("suffix", "codec"), [("xz", lzma), ("bz2", bz2)])
def test_compressions(tmp_path, saved, suffix, codec):
    distbp.write_matrix(path := tmp_path / f"A.mtx.{suffix}", A)
    assert codec.decompress(path.read_bytes()).startswith(b"%%MatrixMarket")
    assert np.array_equal(read_matrix(path).toarray(), A)
    packed = codec.compress(b"c a coin\nMARKOV\n1 2 1\nc its scope\n1 0\n2 .25 .75\n")
    assert read_model(saved(f"m.uai.{suffix}", packed)).values.tolist() == [0.25, 0.75]
    for damaged in (packed[:-9], b"plain text, only named so"):
        with pytest.raises(InputError, match=r"damaged|cannot read"):
            read_model(saved(f"m.uai.{suffix}", damaged))


def test_matlab_files(tmp_path):
    path, b = tmp_path / "A.mat", np.array([[1.0], [0], [2.5]])
    problem = {"name": "HB/x", "A": sp.csc_array(A), "Zeros": sp.csc_array((3, 3)), "b": b, "id": 7}
    for variables in ({"Problem": problem}, {"K": A, "f": b}, {"A": sp.csc_array(A), "M": 2 * A, "b": b}):
        scipy.io.savemat(path, variables, do_compression=True)
        assert np.array_equal(read_matrix(path).toarray(), A)
        assert read_vector(path).tolist() == [1, 0, 2.5]
    scipy.io.savemat(path, {"K": A, "M": A})
    with pytest.raises(InputError, match="holds K, M; call the one to read A"):
        read_matrix(path)
    for content in (
        path.read_bytes()[:150],
        b"MATLAB 7.3".ljust(124) + b"\0\2IM",
        b"# Created by Octave\n" * 9,
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match="-v7"):
            read_matrix(path)


def test_boeing_files(tmp_path, saved):
    assert np.array_equal(read_matrix(saved("A.rsa", RSA)).toarray(), A)
    matrix = sp.random_array((9, 9), density=0.4, rng=0, format="csc") - 0.1 * sp.eye_array(9, format="csc")
    scipy.io.hb_write(tmp_path / "A.hb", matrix)
    assert np.array_equal(read_matrix(tmp_path / "A.hb").toarray(), matrix.toarray())
    pattern = "title\n2 1 1 0\npsa 4 4 2 0\n(40I2) (40I2)\n 1 2 3 3 3\n 2 4\n"
    assert read_matrix(saved("A.rb", pattern)).toarray().tolist() == PATH
    hermitian = "title\n3 1 1 1\ncha 2 2 1 0\n(3I2) (3I2) (2F4.1)\n 1 2 2\n 2\n 1.0 2.0\n"
    assert read_matrix(saved("A.rb", hermitian)).toarray().tolist() == [[0, 1 - 2j], [1 + 2j, 0]]


@pytest.mark.parametrize("integer", "iq")
def test_petsc_files(saved, integer):
    matrix, content = petsc(integer)
    assert np.array_equal(read_matrix(saved("A.petsc", content)).toarray(), matrix)
    assert read_vector(saved("A.bin", content)).tolist() == [1, 0, 2.5]


@pytest.mark.parametrize(
    ("content", "weight"),
    [
        ("% METIS\n4 2\n2\n1 4\n% the next has no neighbour\n\n2\n", 1),
        ("4 2 1\n2 7\n1 7 4 7\n\n2 7", 7),
        ("4 2 111 2\n1 5 6 2 7\n1 5 6 1 7 4 7\n1 5 6\n1 5 6 2 7\n\n", 7),
        ("4\n1 1 2\n2 2 1 4\n3 0\n4 1 2\n", 1),
        ("4\n3 1 1\n0 1 1\n2 0\n1 2\n0 3\n", 1),
    ],
)
def test_graph_files(saved, content, weight):
    assert np.array_equal(read_matrix(saved("g.graph", content)).toarray(), weight * np.array(PATH))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.mtx", "%%MatrixMarket vector array real general\n3\n1\n0\n2.5\n"),
        ("b.mtx", "%%MatrixMarket vector coordinate real general\n3 2\n3 2.5\n1 1\n"),
        ("b.txt", '"x"\n"1" 1\n"2" 0\n"3" 2.5\n'),
        ("b.txt", '"x"\n"1" 1\n"2" 0\n"3" 2,5\n'),
        ("b.txt", '"1" 1\n"2" 0\n"3" 2.5\n'),
        ("b.txt", "x\n1 1\n2 0\n3 2.5\n"),
        ("b.txt", '"x"\n"1"\t1\n"2"\t0\n"3"\t2.5\n'),
        ("b.txt", '"site" "x"\n"a b" "north" 1\n"c" "far south" 0\n"d" "east" 2.5\n'),
    ],
)
def test_vector_files(saved, name, content):
    assert read_vector(saved(name, content)).tolist() == [1, 0, 2.5]


def test_two_columns_from_r(saved):
    assert read_vector(saved("b.txt", '"V1" "V2"\n"1" 5 6\n"2" 7 8\n')).tolist() == [[5, 6], [7, 8]]


def test_hugin_and_genie_files(saved):
    for text in (NET, f"class c {{\ninputs = ();\n{NET.partition(chr(10))[2]}}}"):
        model = read_model(saved("m.net", text))
        assert model.states == (("low", 'so "so"', "high"), ("10", "20"))
        assert model.table(1).tolist() == [[0.9, 0.1], [0.75, 0.25], [0.5, 0.5]]
    assert read_model(saved("m.xdsl", XDSL)).table(1).tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize(
    "states", [("low(1)", "high(2)"), ("(0,1]", "(1, Inf)"), ("[0;1[", "[1;2]"), ("(0_1]", "[1_2)")]
)
def test_bif_in_one_block_with_brackets_in_its_states(saved, states):
    text = f"""network n {{ property by = "me";
        variable x {{ type discrete [ 2 ] {{ {", ".join(states)} }}; }}
        variable y {{ type discrete [ 2 ] {{ no, yes }}; }}
        probability ( x ) {{ table 0.5, 0.5; }}
        probability ( y | x ) {{ ({states[1]}) 0.7, 0.3; ( {states[0]} ) 0.9, 0.1; }}
    }}"""
    model = read_model(saved("m.bif", text))
    assert model.state_names("x") == states
    assert model.table(1).tolist() == [[0.9, 0.1], [0.7, 0.3]]


def network(names=("a", "b", "c", "d"), states=("s0", "s1", "s2", "s3")):
    a, b, c, d = names
    sizes, random = dict(zip(names, (2, 3, 4, 2), strict=True)), np.random.default_rng(0)
    tables = []
    for scope in ([b], [a], [b, a, c], [c, a, b, d]):
        shape = [sizes[name] for name in scope]
        tables.append((scope, random.multinomial(16, [1 / shape[-1]] * shape[-1], shape[:-1]) / 16))
    return Model({name: states[:size] for name, size in sizes.items()}, tables, bayesian=True)


def joint(model, names):
    factors = [part for f in range(model.n_factors) for part in (model.table(f), model.scope(f).tolist())]
    return np.einsum(*factors, [int(model.index(name)) for name in names])


def test_names_survive_in_bif(tmp_path):
    model = network(("blood pressure", "größe", "a|b", "table"), ("(0,1]", "// 5%", "{x; y}", "<5"))
    write_model(tmp_path / "m.bif", model)
    again = read_model(tmp_path / "m.bif")
    assert (again.names, again.states) == (model.names, model.states)
    assert np.array_equal(joint(again, model.names), joint(model, model.names))
    with pytest.raises(InputError, match=r"write this model as \.uai"):
        write_model(tmp_path / "m.bif", Model([2], [([0], [1, 2])]))


def test_pyagrum_reads_our_bif_and_we_read_what_it_writes(tmp_path):
    gum, model = pytest.importorskip("pyagrum"), network()
    write_model(tmp_path / "ours.bif", model)
    theirs = gum.loadBN(str(tmp_path / "ours.bif"))
    for name, order in (("m.net", None), ("m.xdsl", "pyagrum")):
        gum.saveBN(theirs, str(tmp_path / name))
        assert np.allclose(
            joint(read_model(tmp_path / name, table_order=order), "abcd"), joint(model, "abcd")
        )
    with pytest.raises(InputError, match="state the table order"):
        read_model(tmp_path / "m.xdsl")


def test_pgmpy_reads_our_bif_and_we_read_what_it_writes(tmp_path):
    files, model = pytest.importorskip("pgmpy.readwrite"), network()
    write_model(tmp_path / "ours.bif", model)
    theirs = files.BIFReader(str(tmp_path / "ours.bif")).get_model()
    for name, writer in (
        ("m.net", files.NETWriter),
        ("m.xdsl", files.XDSLWriter),
        ("m.xbif", files.XMLBIFWriter),
    ):
        writer(theirs).write(str(tmp_path / name))
        assert np.allclose(joint(read_model(tmp_path / name), "abcd"), joint(model, "abcd")), name


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_matrix, "A.rsa", RSA.replace("RSA", "RSE"), "line 3: these are unassembled"),
        (read_matrix, "A.rsa", RSA.replace("1223", "1213"), r"line 7: both \(1, 2\) and \(2, 1\)"),
        (read_matrix, "A.rsa", RSA.replace("1223", "1224"), "line 7: row 4 does not exist"),
        (read_matrix, "A.rsa", RSA.replace("1345", "1435"), "line 6: the columns' starts"),
        (read_matrix, "A.rsa", RSA.replace(" 4.500D+00", "       4.5"), "line 8: '4.5' has no exponent"),
        (read_matrix, "A.rsa", RSA.partition(" 2.000")[0], "cut short"),
        (read_matrix, "A.petsc", petsc(scalar="f")[1], "not real doubles"),
        (read_matrix, "A.bin", b"something else", "not in PETSc's binary form"),
        (read_matrix, "g.graph", "3 2\n2\n1 3\n1\n", "line 3: node 2 lists node 3, which does not"),
        (read_matrix, "g.graph", "2 2\n2 2\n1 1\n", "line 2: node 1 lists node 2, twice"),
        (read_matrix, "g.graph", "3 2\n1\n0 2\n1\n", "line 3: node 0 does not exist"),
        (read_matrix, "g.graph", "3 2\n2\n1 3\n", "2 edges need 4 neighbours"),
        (read_matrix, "g.graph", "3\n1 1 2\n2 2 1 3\n", "cut short"),
        (read_matrix, "g.graph", "2\n1 1 2\n1 1 2\n", "line 3: node 1 is out of place"),
        (read_matrix, "A.mtx", "%%MatrixMarket matrix array real symmetric\n2 2\n4\n1\n1\n3\n", "'general'"),
        (read_matrix, "A.tar.gz", "", "Unpack it"),
        (read_matrix, "A.coo", "", "distbp.write_matrix"),
        (read_vector, "b.rds", "", "write.csv"),
        (read_vector, "b.txt", "x\n1 000\n2 000\n3 000\n", "the header names 1"),
        (read_vector, "b.txt", '"x"\n"1" 5\n"3" 6\n', "without a gap"),
        (read_model, "m.dsl", "", "pyagrum.saveBN"),
        (read_model, "m.net", NET.replace("discrete", "continuous"), "line 2: 'continuous node grade'"),
        (read_model, "m.net", NET.replace("(3 1)", "(3 x)"), "line 6: 'x' is not"),
        (read_model, "m.net", NET.replace("data = ((", "model_data = (("), "line 4: 'n' has no 'data'"),
        (read_model, "m.net", NET[:-4], "line 10: expected a closed"),
        (read_model, "m.xdsl", XDSL.replace("deterministic", "noisymax"), "line 4: 'y' is a <noisymax>"),
        (read_model, "m.xdsl", XDSL.replace("yes no yes", "yes no"), "line 5: expected 3 of the states"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_place_and_the_remedy(saved, read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(name, content))
