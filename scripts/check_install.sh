#!/bin/sh
# Installs distbp into a clean environment outside the checkout, makes it read-only, and runs the main job
# on Ray. The source is a wheel built here, or with the argument "git", the checkout's last commit.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
pip="env/bin/pip --quiet --disable-pip-version-check"
if [ "${1:-wheel}" = git ]; then
    $pip install --no-compile "git+file://$root"
else
    $pip wheel --no-deps "$root"
    $pip install --no-compile distbp-*.whl
fi
test -f env/lib/python3*/site-packages/distbp/py.typed

chmod -R a-w env
set -- env -u PYTHONPATH HOME="$work" XDG_CACHE_HOME="$work/cache" \
    env/bin/distbp solve --problem membrane --size 200x200 --method min-sum --workers 2 --json
if [ "$(id -u)" = 0 ]; then
    # Permissions bind root only once it has given up the right to override them.
    set -- setpriv --bounding-set=-dac_override "$@"
fi
"$@" | env/bin/python -c '
import json, sys
result = json.load(sys.stdin)
assert result["converged"] and result["workers"] == 2, result'
test -z "$(find env -name '*.nbi')"
echo "The read-only install works."
