#!/bin/sh
# Installs distbp into a clean environment outside the checkout, makes it read-only, and runs the main job
# on Ray, then a study on two launched nodes. The source is a wheel built here, or with the argument "git",
# the checkout's last commit.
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
distbp() {
    set -- env -u PYTHONPATH HOME="$work" XDG_CACHE_HOME="$work/cache" env/bin/distbp "$@"
    if [ "$(id -u)" = 0 ]; then
        # Permissions bind root only once it has given up the right to override them.
        set -- setpriv --bounding-set=-dac_override "$@"
    fi
    "$@"
}
distbp solve --problem membrane --size 200x200 --method min-sum --workers 2 --json > result.json

printf '%s\n' '%%MatrixMarket matrix coordinate real symmetric' '3 3 5' '1 1 3' '2 1 -1' '2 2 3' '3 2 -1' '3 3 3' > A.mtx
printf '%s\n' '[weights]' 'matrix = "A.mtx"' 'method = "min-sum"' 'workers = 2' 'x = "c"' 'c = [1, 2]' > study.toml
distbp launch --hosts localhost,localhost --shell "sh -c" --python env/bin/python --cpus 1 --no-compile \
    -- scale study.toml --output .

env/bin/python -c '
import csv, json
result = json.load(open("result.json"))
assert result["converged"] and result["workers"] == 2, result
rows = [(row["c"], row["blocks"], row["reason"]) for row in csv.DictReader(open("results.csv"))]
assert rows == [("1", "2", "converged"), ("2", "2", "converged")], rows'
test -z "$(find env -name '*.nbi')"
echo "The read-only install works."
