#!/usr/bin/env bash
# gpu_check.sh [PART ...] [flags]: see gpu_check.py. latentloom need not be installed.
# PYTHON is one that has PyTorch, and WHEELS a folder with the wheels that it lacks.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$root/.venvs/torch/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [[ -n ${WHEELS:-} ]]; then
    packages=$(mktemp -d)
    trap 'rm -rf "$packages"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" \
        "$WHEELS"/*.whl
    PYTHONPATH=$packages:$PYTHONPATH
fi
"$python" "$root/tools/gpu_check.py" "$@"
