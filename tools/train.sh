#!/usr/bin/env bash
# bash tools/train.sh FILE CONFIG NPROC [flags] [key=value ...]
# NODE, NODE_RANK, ADDR and PORT in the environment describe a job on several machines.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if (($# < 3)); then
    echo "usage: bash tools/train.sh FILE CONFIG NPROC [flags] [key=value ...]" >&2
    exit 2
fi

locate() {
    for path in "$1" "$root/projects/Stable_Diffusion/$1" "$root/$1"; do
        [[ -f $path ]] && echo "$path" && return
    done
    echo "error: There is no $1, here or under projects/Stable_Diffusion/." >&2
    return 2
}

file=$(locate "$1")
config=$(locate "$2")
exec bash "$root/tools/python.sh" "$file" --config-file "$config" --nproc "$3" "${@:4}"
