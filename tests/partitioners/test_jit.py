import os
import subprocess
import sys

import pytest

from partitioners._core.jit import kernel

RUN = """
import logging, partitioners
logging.basicConfig(level="INFO")
partitioners.__path__.append(".")
from partitioners.outer import outer
print(outer(1))
"""
OUTER = """
from partitioners.inner import inner
from partitioners._core.jit import kernel
@kernel
def outer(x): return inner(x)
"""
INNER = """
from partitioners._core.jit import kernel
@kernel(inline=True, internal=True)
def inner(x): return x + {}
"""
TYPED = """
from collections import namedtuple
from partitioners._core.jit import kernel
@kernel
def first(pair): return pair.x
{0} = namedtuple("{0}", "x y")
def outer(x): return first({0}(x, x))
"""
VARIANCES = """
import distbp
print(distbp.variances(distbp.gallery.thinplate((40, 30)).matrix(), workers=0).values.tolist())
"""


def test_the_run_that_compiles_gives_the_bits_of_the_runs_that_load(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (
        subprocess.check_output([sys.executable, "-c", VARIANCES], env=environment) for _ in range(2)
    )
    assert first.split() == later.split()


def test_the_cache_serves_until_a_helper_in_another_file_changes(tmp_path):
    def run(step):
        (tmp_path / "inner.py").write_text(INNER.format(step))
        done = subprocess.run([sys.executable, "-Bc", RUN], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout, "compiling" in done.stderr

    (tmp_path / "outer.py").write_text(OUTER)
    assert [run(1), run(1), run(20)] == [("2\n", True), ("2\n", False), ("21\n", True)]


def test_a_kernel_is_compiled_again_when_its_argument_type_is_renamed(tmp_path):
    for name in ("Old", "New"):
        (tmp_path / "outer.py").write_text(TYPED.format(name))
        assert subprocess.check_output([sys.executable, "-Bc", RUN], cwd=tmp_path) == b"1\n"


@kernel(internal=True)
def larger(a, b):
    return a if a > b or a != a else b


@kernel
def largest_ratio(a, b):
    return larger(a / b, 1.0)


def test_kernels_keep_nan_and_internal_ones_refuse_python():
    assert str(largest_ratio(0.0, 0.0)) == "nan"
    with pytest.raises(TypeError, match="only from other kernels"):
        larger(1.0, 1.0)


@pytest.mark.parametrize("refused", ["fcntl.flock", "os.replace", "pickle.load"])
def test_kernels_run_where_the_cache_cannot_be_locked_written_or_read(monkeypatch, tmp_path, refused):
    def refuse(*_):
        raise PermissionError

    def double(x):
        return 2 * x

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert kernel(double)(1) == 2
    monkeypatch.setattr(refused, refuse)
    assert kernel(double)(1.5) == 3


def test_the_cache_of_a_release_with_other_types_is_passed_over(tmp_path):
    def run(name, fields):
        kind = f"from collections import namedtuple\nPair = {name} = namedtuple({name!r}, {fields!r})"
        (tmp_path / "kinds.py").write_text(kind)
        code = "import kinds, user; print(user.first(kinds.Pair(a=1, b=2)))"
        return subprocess.run([sys.executable, "-Bc", code], cwd=tmp_path, capture_output=True, text=True)

    imports = "from kinds import Pair\nfrom partitioners._core.jit import kernel\n"
    (tmp_path / "user.py").write_text(f"{imports}@kernel\ndef first(pair: Pair):\n    return pair.a\n")
    for name, fields in [("Old", "a b"), ("New", "a b"), ("New", "b a")]:
        done = run(name, fields)
        assert done.stdout == "1\n", done.stderr
