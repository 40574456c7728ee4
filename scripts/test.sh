#!/bin/sh
# Runs the tests. Arguments go to pytest.
set -eu
# shellcheck source=scripts/environment.sh
. "$(dirname "$0")/environment.sh"
provide test
cd "$root"
OMP_NUM_THREADS=1 exec "$venv/bin/pytest" --numprocesses 2 --dist loadfile "$@"
