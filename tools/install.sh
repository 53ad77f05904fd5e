#!/usr/bin/env bash
# Build .venvs/ENGINE from requirements/ENGINE.txt. PYTHON names the interpreter to build it on,
# and UV a uv to install with, which is faster than pip but does not read pip's settings.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
engine=$1

case $engine in
torch | lowest) wanted=3.11 test='>= (3, 11)' ;;
oneflow) wanted=3.10 test='== (3, 10)' ;;
esac

suits() {
    "$1" -c "import sys, ensurepip; sys.exit(not sys.version_info[:2] $test)" 2>/dev/null
}

find_python() {
    local python
    for python in "${PYTHON:-}" python3 "python$wanted" python3.1{2,3,4} \
        "${PYENV_ROOT:-$HOME/.pyenv}/versions/$wanted".*/bin/python; do
        suits "$python" && echo "$python" && return
    done
    if command -v uv >/dev/null && uv python install "$wanted" >&2; then
        python=$(uv python find --system "$wanted") && suits "$python" && echo "$python" && return
    fi
    command -v micromamba >/dev/null || return
    python=$PWD/.venvs/python$wanted
    micromamba create --yes --quiet --prefix "$python" --channel conda-forge "python=$wanted" >&2 &&
        echo "$python/bin/python"
}

if [[ $engine == oneflow && $(uname -sm) != "Linux x86_64" ]]; then
    echo "error: OneFlow is built for Linux on x86-64 only. Use ENGINE=torch." >&2
    exit 2
fi
if ! python=$(find_python); then
    echo "error: The $engine engine needs Python $wanted, and none was found. Install it with your" >&2
    echo "package manager or 'pyenv install $wanted', install uv or micromamba, or set PYTHON." >&2
    exit 2
fi

echo "Installing the $engine engine into .venvs/$engine. The first time, this takes a few minutes."
# Another interpreter, put over an environment that exists, would break it.
[[ -x .venvs/$engine/bin/pip ]] || "$python" -m venv ".venvs/$engine"
install=(".venvs/$engine/bin/pip" install)
[[ -z ${UV:-} ]] || install=("$UV" pip install --python ".venvs/$engine")
"${install[@]}" --quiet --requirement "requirements/$engine.txt"
".venvs/$engine/bin/pip" install --quiet --no-deps --no-build-isolation --editable .
