"""Time latentloom and the plain loop in turn, on the same random model, and print the ratios.

    python benchmarks/speed.py sd15:lora:512:1 sd2:full:512:32 [flags of latentloom benchmark]

Each case is ARCHITECTURE:METHOD:SIZE:BATCH. This needs the PyTorch environment.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from latentloom.benchmark.architectures import ARCHITECTURES
from latentloom.benchmark.inputs import write_model
from latentloom.launch.processes import run_alone

PLAIN_LOOP = Path(__file__).with_name("plain_loop.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plain-steps", type=int, help="default: as many; 0 leaves it out")
    parser.add_argument("--models", type=Path, help="keep the random models here")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU, if there is one")
    args, own_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as work:
        for case in args.cases:
            name, method, size, batch = case.split(":")
            model, result = (args.models or Path(work)) / name, Path(work, "figures.json")
            if not model.exists():
                run_alone(partial(write_model, ARCHITECTURES[name], model))
            flags = [f"--method={method}", f"--size={size}", f"--batch={batch}"]
            flags += [f"--device={args.device}"] if args.device else []
            own = f"--model={model}", f"--steps={args.steps}", f"--json={result}", *own_flags
            python("-m", "latentloom", "benchmark", *flags, *own)
            line = {"case": case, "ours": json.loads(result.read_text())}
            if args.plain_steps != 0:
                steps = f"--steps={args.plain_steps or args.steps}"
                plain = json.loads(python(PLAIN_LOOP, model, *flags, steps).splitlines()[-1])
                ratio = plain["step_seconds"] / line["ours"]["step_seconds"]
                line |= {"plain": plain, "times_as_fast": ratio}
            print(json.dumps(line), flush=True)


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    main()
