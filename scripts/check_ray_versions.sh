#!/bin/sh
# Tries minor versions of Ray, by default all that pyproject.toml allows: that a local run binds and contacts
# loopback only, that it has a token, and that nodes join. Needs root, ip and strace; a skipped test fails.
# An untried Ray may probe cloud addresses, so it runs only in a network namespace with no route out.
set -eu
cd "$(dirname "$0")/.."
# shellcheck disable=SC2046
[ $# -gt 0 ] || set -- $(awk -F '[.,"]' '/"ray>=/ { for (minor = $3; minor < $5; minor++) print "2." minor }' pyproject.toml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/env"
pip="$work/env/bin/pip --quiet --disable-pip-version-check"
$pip install --editable . hypothesis pytest pytest-timeout

failed=0
for version in "$@"; do
    $pip install "ray==$version.*"
    if ! HOME=$work unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$work/env/bin/pytest" -q -rfs \
        tests/runtime/test_whole_process.py tests/cluster/test_joining.py tests/cluster/test_multi_node.py \
        -k "loopback or metadata or token or authentication or growing or ctrl_c or three_nodes" \
        > "$work/log" 2>&1 || grep -q ^SKIPPED "$work/log"; then
        cat "$work/log"
        failed=1
    fi
    echo "Ray $("$work/env/bin/pip" show ray | sed -n 's/^Version: //p'): $(tail -n 1 "$work/log")"
done
exit $failed
