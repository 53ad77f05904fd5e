#!/usr/bin/env bash
# Run a script with this checkout importable, in the first Python that has the engine that the
# arguments ask for: $PYTHON, the active python3, or an environment that `make install` built.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
[[ -n ${PYTHON:-} ]] && exec "$PYTHON" "$@"

engine=auto previous=
for argument in "$@"; do
    [[ $previous == --engine ]] && engine=$argument
    [[ $argument == --engine=* ]] && engine=${argument#--engine=}
    previous=$argument
done

probe='import sys; from latentloom.engines import choose; choose(sys.argv[1])'
for wanted in "$engine" auto; do  # With the wrong engine, latentloom says what to install.
    for python in python3 "$root"/.venvs/{torch,oneflow}/bin/python; do
        "$python" -c "$probe" "$wanted" 2>/dev/null && exec "$python" "$@"
    done
done
echo "error: latentloom's dependencies are not installed. Run 'make install' in $root." >&2
exit 2
