"""The resident memory of a run on the built-in model, step by step.

Any further arguments go to `latentloom train`, after the recipe.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def resident_mb(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--steps", type=int, default=5000)
    arguments, further = parser.parse_known_args()
    command = [sys.executable, "-m", "latentloom", "train", arguments.recipe, "--demo"]
    command += [
        f"train.train_iter={arguments.steps}",
        f"train.log_period={arguments.steps // 10}",
    ]

    print("step  launcher MB  ranks MB")
    with tempfile.TemporaryDirectory() as out:
        command += [*further, f"--out={out}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout or ():
                if line.startswith("step"):
                    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                    used = sum(resident_mb(int(pid)) for pid in ranks)
                    done = line.split()[1].partition("/")[0]
                    print(f"{done:>6} {resident_mb(job.pid):12.1f} {used:9.1f}", flush=True)
    return job.returncode


if __name__ == "__main__":
    sys.exit(main())
