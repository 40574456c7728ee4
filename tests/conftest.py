import os
from pathlib import Path

import pytest
from hypothesis import settings

import distbp

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--compiled", action="store_true", help="run distbp compile, and fail if a test compiles"
    )


def pytest_configure(config):
    if config.getoption("--compiled") and not hasattr(config, "workerinput"):
        from kernel_cache import Count

        config.pluginmanager.register(Count())


@pytest.fixture(scope="session")
def data():
    """The folder of public matrices and networks, which is not part of the project."""
    folder = Path(os.environ.get("DISTBP_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no public data: set DISTBP_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def cluster():
    with distbp.Cluster(workers=2) as warm:
        yield warm
