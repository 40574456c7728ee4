# shellcheck shell=sh
# Sourced by the other scripts. `provide EXTRAS` makes .venv on first use and installs the project into it,
# again whenever pyproject.toml has changed. Set PYTHON to choose the interpreter.
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

provide() {
    stamp=$venv/installed-$1.toml
    cmp -s "$root/pyproject.toml" "$stamp" && return
    if [ ! -x "$venv/bin/pip" ]; then
        echo "Making $venv" >&2
        "${PYTHON:-python3}" -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else
            "distbp needs Python 3.11 or later: set PYTHON to one")'
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "${root}[$1]" >&2
    cp "$root/pyproject.toml" "$stamp"
}
