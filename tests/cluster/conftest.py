import subprocess
from contextlib import ExitStack

import namespaces
import pytest


@pytest.fixture
def hosts():
    with ExitStack() as exits:
        try:
            names = exits.enter_context(namespaces.hosts(3))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs ip and the right to make network namespaces")
        yield names
