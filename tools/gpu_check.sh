#!/usr/bin/env bash
# The GPU's tests, then its benchmarks beside the plain loop. It needs 80 GB, and PyTorch's engine.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-.venvs/torch/bin/python}
cases=(sd15:lora:512:1 sd2:full:512:32 sd15:boft:512:1)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
speed=("$python" benchmarks/speed.py --steady-only)

# Compiling takes most of the time, so it is done side by side. The timings then have the GPU alone.
for case in "${cases[@]}"; do
    "${speed[@]}" "$case" --models "$work/$case" --steps 1 --plain-steps 0 >/dev/null &
done
status=0
"$python" -m pytest --gpu --numprocesses 8 --quiet --tb short tests/test_gpu.py || status=$?
wait
for case in "${cases[@]}"; do
    "${speed[@]}" "$case" --models "$work/$case" --steps 30 --plain-steps 12 || status=$?
done
exit "$status"
