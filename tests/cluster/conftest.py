import subprocess
from contextlib import ExitStack

import namespaces
import pytest
import sites


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", sites.ENVIRONMENT["RAY_health_check_period_ms"])
    with ExitStack() as exits:
        try:
            names = exits.enter_context(namespaces.hosts(3))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs ip and the right to make network namespaces")
        yield names
