#!/bin/sh
# Runs a distbp command from the checkout. With no arguments: min-sum on a generated grid, on two Ray actors.
set -eu
# shellcheck source=scripts/environment.sh
. "$(dirname "$0")/environment.sh"
provide plot
[ $# -gt 0 ] || set -- solve --problem membrane --size 1000x1000 --method min-sum --workers 2
exec "$venv/bin/distbp" "$@"
