import csv
import gzip
import json
import random
import re

import numpy as np
import pytest

import distbp
from distbp import InputError, Model, read_evidence, read_model, write_evidence, write_model

UAI = "BAYES\n3\n2 3 2\n3\n1 0\n1 1\n3 0 1 2\n2\n.2 .8\n3\n.1 .3 .6\n12\n1 0 .9 .1 .8 .2\n.7 .3 .6 .4 .5 .5\n"
BIF = """network example {
}
variable wet {
  type discrete [ 2 ] { yes, no };
}
variable age {
  type discrete [ 3 ] { <5, 5/12, 12+ };
}
variable grün {
  type discrete [ 2 ] { a, b };
}
probability ( wet ) {
  table 0.2, 0.8;
}
probability ( age ) {
  table 0.1, 0.3, 0.6;
}
probability ( grün | wet, age ) {
  (no, 12+) 0.5, 0.5;
  (yes, <5) 1, 0;
  (no, <5) 0.7, 0.3;
  (yes, 5/12) 0.9, 0.1;
  (no, 5/12) 0.6, 0.4;
  (yes, 12+) 0.8, 0.2;
}
"""
JAVABAYES = """// by hand
network "an {odd} name" { property "url = http://example.org; }" ; }
variable "wet" { type discrete[2] { "yes" "no" }; property "position = (1, 2)" ; }
variable "age" { property a = b; type discrete[3] { "<5" /* small */ "5/12" "12+" }; }
probability ( "grün" "wet" "age" ) { table 1 .9 .8 .7 .6 .5 0 .1 .2 .3 .4 .5 ; }
variable "grün" { type discrete[2] { "a" "b" }; }
probability ( "wet" ) { property "(x)"; default .2 .8 ; }
probability ( "age" ) { table .1 .3 .6 ; }
"""
XML = """<?xml version="1.0"?>
<!DOCTYPE BIF [ <!ELEMENT BIF ( NETWORK )*> ]>
<BIF VERSION="0.3"><NETWORK><NAME>example</NAME>
<VARIABLE TYPE="nature"><NAME>wet</NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME>age</NAME><OUTCOME>&lt;5</OUTCOME><OUTCOME>5/12</OUTCOME><OUTCOME>12+</OUTCOME></VARIABLE>
<variable><name> grün </name><outcome>a</outcome><outcome>b</outcome></variable>
<DEFINITION><FOR>wet</FOR><TABLE>.2 .8</TABLE></DEFINITION>
<DEFINITION><FOR>age</FOR><TABLE>.1 .3 .6</TABLE></DEFINITION>
<DEFINITION><FOR>grün</FOR><GIVEN>wet</GIVEN><GIVEN>age</GIVEN>
<TABLE>1 0 .9 .1 .8 .2 <!-- no -->
.7 .3 .6 .4 .5 .5</TABLE></DEFINITION>
</NETWORK></BIF>
"""
SAMPLES = {"uai": ("uai", UAI), "bif": ("bif", BIF), "javabayes": ("bif", JAVABAYES), "xml": ("xmlbif", XML)}
HABITS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
    "tabs": lambda text: text.replace(" ", "\t"),
    "case": lambda text: re.sub(
        r"BAYES|\b(network|variable|type|discrete|probability|table|default)\b",
        lambda m: m[0].swapcase(),
        text,
    ),
}


def read(folder, kind, content):
    path = folder / f"my nét.{kind}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_evidence(path) if kind == "evid" else read_model(path)


def assert_is_the_example(model):
    assert model.bayesian
    assert model.cardinalities.tolist() == [2, 3, 2]
    assert model.scope_vars.tolist() == [0, 1, 0, 1, 2]
    assert model.values[:5].tolist() == [0.2, 0.8, 0.1, 0.3, 0.6]
    assert model.values[5:].tolist() == [1, 0, 0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.6, 0.4, 0.5, 0.5]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_dialect_gives_the_same_model(tmp_path, sample, habit):
    kind, text = SAMPLES[sample]
    content = HABITS[habit](text).encode()
    for model in (
        read(tmp_path, kind.upper(), content),
        read(tmp_path, f"{kind}.GZ", gzip.compress(content)),
    ):
        assert_is_the_example(model)
        assert kind == "uai" or (model.names[2], model.states[1]) == ("grün", ("<5", "5/12", "12+"))


def test_comments_and_defaults(tmp_path):
    assert_is_the_example(read(tmp_path, "uai", "# top\n" + UAI.replace("\n", " # 1 2\n")))
    assert_is_the_example(read(tmp_path, "bif", "# top\n" + BIF.replace("\n", " // };\n")))
    assert_is_the_example(read(tmp_path, "bif", "// Søren\n".encode("latin-1") + BIF.encode()))
    assert_is_the_example(read(tmp_path, "bif", BIF.replace("(no, 12+)", "default")))


@pytest.mark.parametrize(
    ("written", "name"), [('"a, (b) | c;"', "a, (b) | c;"), ("very wet", "very wet"), ("#1", "#1")]
)
def test_odd_names_in_bif(tmp_path, written, name):
    model = read(tmp_path, "bif", BIF.replace("yes", written).replace("age", written))
    assert_is_the_example(model)
    assert (model.names[1], model.states[0][0]) == (name, name)


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("uai", UAI.replace("BAYES", "BAYS"), "line 1: expected BAYES or MARKOV"),
        ("uai", UAI.replace("2 3 2", "2 0 2"), "line 3: variable 1 has 0 states"),
        ("uai", UAI.replace("3 0 1 2", "3 0 1 3"), "line 7: factor 2 names variable 3"),
        ("uai", UAI.replace("3 0 1 2", "3 0 1 1"), "line 7: factor 2 names variable 1 twice"),
        ("uai", UAI.replace("3 0 1 2", "3 0 1.5 2"), "line 7: expected a variable"),
        ("uai", UAI.replace(".2 .8", ".2"), "line 11: expected 3, the size of factor 1's table"),
        ("uai", UAI.replace(".2 .8", "0,2 0,8"), "line 9: '0,2' is not"),
        ("uai", UAI.replace(".2 .8", ".2 -.8"), "line 9: -0.8 is negative"),
        ("uai", UAI[:-4], "line 14: the file ends within the table of factor 2"),
        ("uai", UAI + "1\n", "line 15: numbers go on"),
        ("uai", "MARKOV\n99999999999\n2 2\n", "line 2: 99,999,999,999 variables are declared"),
        ("uai", "MARKOV 2 1000000 1000000 1\n2 0 1\n1", "line 2: factor 0 would have 1e.12 entries"),
        ("uai", "MARKOV 2 16000000 16000000 0", "in no factor"),
        (
            "bif",
            BIF.replace("(no, <5)", "(nope, <5)"),
            "line 21: 'wet' has no state 'nope'. Did you mean 'no'",
        ),
        ("bif", BIF.replace("(no, <5)", "(yes, <5)"), "line 21: the row 'yes, <5' .* twice"),
        (
            "bif",
            BIF.replace("  (no, <5) 0.7, 0.3;\n", ""),
            "line 18: 'grün' has no probabilities for 'no, <5'",
        ),
        ("bif", BIF.replace("0.7, 0.3", "0,7, 0,3"), "line 21: expected 2 values for 'grün', found 4"),
        ("bif", BIF.replace("0.7, 0.3", "0.7,\n0.3x"), "line 22: '0.3x' is not"),
        ("bif", BIF.replace("0.7, 0.3", "0.7, -0.3"), "line 21: -0.3 is negative"),
        ("bif", BIF.replace("[ 3 ]", "[ 4 ]"), "line 6: this variable declares 4 states but lists 3"),
        ("bif", BIF.replace("wet, age", "wet, aeg"), "line 18: 'aeg' is not declared. Did you mean 'age'"),
        ("bif", BIF.replace("( wet ) {\n  table", "( wet | grün ) {\n  default"), "cycle"),
        ("bif", BIF[: BIF.index("probability ( grün")], "line 9: 'grün' has no table"),
        ("bif", BIF[:-3], "line 18: this probability block is never closed"),
        ("bif", BIF + "/* and", "line 26: this comment is never closed"),
        ("bif", BIF.encode("latin-1"), "line 9: a name here is not UTF-8"),
        (
            "bif",
            JAVABAYES.replace("1 .9 .8 .7 .6 .5 0 .1 .2 .3 .4", "1 0 .9 .1 .8 .2 .7 .3 .6 .4 .5"),
            "runs slowest",
        ),
        ("xml", XML.replace(".7 .3", ".7 x"), "line 11: 'x' is not"),
        ("xml", XML.replace(".7 .3", ".7"), "line 10: expected 12 values"),
        ("xml", XML.replace("</NETWORK>", ""), "line 12: cannot read this XML"),
        ("xml", XML.replace("<!ELEMENT BIF ( NETWORK )*>", '<!ENTITY a "b">'), "line 2: .*entity"),
        ("xml", XML.replace("nature", "decision"), "line 4: decision"),
        ("evid", "2\n0 1\n0 0\n", "line 3: variable 0 is observed as both"),
        ("evid", "3 0 1 2 0\n", "3 observations need 6 numbers"),
        ("evid", "2\n1 0 1\n1 0 0\n", "holds 2 samples"),
        ("evid", "", "is empty"),
        ("evid", "1 0 -1\n", "whole number"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_damaged_files_name_cause_and_line(tmp_path, kind, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind, content)


def test_a_default_cannot_claim_an_absurd_table(tmp_path):
    names = [f"v{k}" for k in range(60)]
    text = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}\n" for name in names)
    with pytest.raises(InputError, match=r"line 61: .* far larger than the file"):
        read(tmp_path, "bif", text + f"probability ( v0 | {', '.join(names[1:])} ) {{ default .5, .5; }}")


def mutated(text, rng):
    pieces = re.findall(r"\w+|\W", text)
    extra = [
        "-1",
        "0",
        "1e308",
        "99999999999",
        "nan",
        '"',
        "/*",
        "//",
        "#",
        "|",
        "{",
        "}",
        "(",
        ")",
        ";",
        "é",
        "\x1b",
    ]
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(pieces) or 1)
        pieces[at : at + rng.choice([0, 1, 1, 2, 5])] = rng.sample([*pieces, *extra * 3], rng.randint(0, 2))
    return "".join(pieces[: rng.choice([None, None, None, rng.randrange(len(pieces) or 1)])])


@pytest.mark.parametrize("sample", SAMPLES)
def test_fuzzed_files_give_a_sound_model_or_a_located_error(tmp_path, sample):
    (kind, text), rng, messages = SAMPLES[sample], random.Random(sample), []
    for _ in range(1000):
        try:
            model = read(tmp_path, kind, mutated(text, rng))
        except InputError as error:
            messages.append(str(error))
            continue
        assert all(model.table(f).min() >= 0 for f in range(model.n_factors))
    assert 500 < len(messages) < 1000
    assert [text for text in messages if not re.search(r", line \d+: |declares no variable", text)] == []


@pytest.mark.parametrize("seed", range(30))
def test_uai_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5, rng.integers(1, 7))
    scopes = [rng.permutation(len(counts))[: rng.integers(4)] for _ in range(rng.integers(6))]
    tables = [10 ** rng.uniform(-330, 300, counts[scope]) for scope in scopes]
    model = Model(counts, zip(scopes, tables, strict=True), bayesian=seed % 2)
    write_model(tmp_path / "m.uai.gz", model)
    again = read_model(tmp_path / "m.uai.gz")
    for name in ("bayesian", "cardinalities", "scope_ptr", "scope_vars", "values"):
        assert np.array_equal(getattr(again, name), getattr(model, name))


@pytest.mark.parametrize(
    ("content", "evidence"),
    [
        ("2 4 1 0 2", {4: 1, 0: 2}),
        ("\ufeff1\r\n2\t4 1 # seen\r\n\r\n0 2\r\n", {4: 1, 0: 2}),
        ("1 3 0", {3: 0}),
        ("1\n1 3 0", {3: 0}),
        ("0", {}),
        ("1\n0\n", {}),
    ],
)
def test_both_evidence_layouts(tmp_path, content, evidence):
    assert read(tmp_path, "evid", content) == evidence


def test_evidence_is_checked_against_the_model(tmp_path):
    model = read(tmp_path, "bif", BIF)
    write_evidence(tmp_path / "e.json", {"grün": "b", "wet": [1, 2]})
    assert read_evidence(tmp_path / "e.json", model) == {"grün": "b", "wet": [1, 2]}
    (tmp_path / "e.evid").write_text("2\n0 1\n2 2\n")
    with pytest.raises(InputError, match="line 3: variable 'grün' has no state 2"):
        read_evidence(tmp_path / "e.evid", model)
    with pytest.raises(InputError, match="indices only"):
        write_evidence(tmp_path / "e.evid", {"wet": 0})


@pytest.mark.parametrize("suffix", ["bif", "bifxml"])
def test_files_that_pyagrum_writes(tmp_path, suffix):
    gum = pytest.importorskip("pyagrum")
    network = gum.fastBN("a[3]->c[2]<-b[4];c->d{x|y|z}<-a")
    gum.saveBN(network, str(tmp_path / f"n.{suffix}"))
    model = read_model(tmp_path / f"n.{suffix}")
    assert model.n_factors == 4
    for f in range(4):
        names = [model.name(v) for v in model.scope(f)]
        for states, p in np.ndenumerate(model.table(f)):
            assert p == pytest.approx(network.cpt(names[-1])[dict(zip(names, states, strict=True))], abs=1e-5)


def test_public_dialects_hold_distributions(data):
    paths = sorted(data.glob("networks/*/*.bif")) + sorted(data.glob("networks/*/*.bifxml"))
    assert paths
    for model in map(read_model, paths):
        assert max(abs(model.table(f).sum(axis=-1) - 1).max() for f in range(model.n_factors)) < 0.011


def test_answers_keep_names_as_text(tmp_path):
    model = Model({"=SUM(A1)": ["-1", "@x"], 'a,"b"\n': ["+a"]}, [([0], [1e300, 2e300]), ([1], [1e77 / 3])])
    result = distbp.marginals(model)
    p, q = result[0].tolist()
    for kind in ("MAR", "PR", "json", "csv"):
        distbp.write_marginals(tmp_path / f"m.{kind}", result)
    assert (tmp_path / "m.MAR").read_text() == f"MAR\n2 2 {p} {q} 1 1.0\n"
    assert float((tmp_path / "m.PR").read_text().removeprefix("PR\n")) == pytest.approx(377, rel=1e-14)
    written = json.loads((tmp_path / "m.json").read_text())
    assert written["marginals"] == {"=SUM(A1)": {"-1": p, "@x": q}, 'a,"b"\n': {"+a": 1.0}}
    with open(tmp_path / "m.csv", newline="", encoding="utf-8") as file:
        _, *cells = csv.reader(file)
    assert cells == [["'=SUM(A1)", "-1", str(p)], ["'=SUM(A1)", "'@x", str(q)], ['a,"b"\n', "'+a", "1.0"]]
    for kind in ("MAP", "json", "csv"):
        distbp.write_assignment(tmp_path / f"a.{kind}", distbp.most_probable(model), model)
    assert (tmp_path / "a.MAP").read_text() == "MAP\n2 1 0\n"
    assert json.loads((tmp_path / "a.json").read_text())["assignment"]["=SUM(A1)"] == "@x"
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == "'=SUM(A1),'@x"
