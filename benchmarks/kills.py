"""Kill a run with SIGKILL at random moments, resume it each time, and compare with an unbroken one.

Any further arguments go to `latentloom train`, after the recipe.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

STEPS_A_KILL = 4


def records(out: Path) -> list[str]:
    file = out / "metrics.json"
    return file.read_text().splitlines() if file.exists() else []


def result(out: Path) -> tuple[list[tuple[int, float]], dict[Path, bytes]]:
    losses = [(row["iteration"], row["loss"]) for row in map(json.loads, records(out))]
    files = (*out.glob("model_final/*"), *out.glob("model_sd_for_inference/**/*.*"))
    return losses, {file.relative_to(out): file.read_bytes() for file in files}


def kill_once(command: list[str], out: Path, wait: float, in_training: bool) -> str:
    """Kill `wait` seconds after the start, or after the first step. Says what was going on."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        if in_training:
            next(line for line in job.stdout if line.startswith("step"))
        time.sleep(wait)
        has_ended = job.poll() is not None
        with suppress(psutil.NoSuchProcess):
            for rank in psutil.Process(job.pid).children():
                rank.kill()
        job.kill()
    if has_ended:
        sys.exit(f"The run ended by itself, with status {job.returncode}.")
    if not in_training:
        return "starting"
    return "saving" if any(out.glob(".partial-*")) else "training"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, further = parser.parse_known_args()
    rng, steps = random.Random(arguments.seed), STEPS_A_KILL * (arguments.kills + 3)
    command = [sys.executable, "-m", "latentloom", "train", arguments.recipe, "--demo", "--resume"]
    command += [f"train.train_iter={steps}", "train.checkpointer.period=1", "train.log_period=1"]

    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        subprocess.run([*command, *further, f"--out={unbroken}"], check=True, capture_output=True)
        # The span of a kill comes from this machine's pace, saves included.
        saves = sorted(file.stat().st_mtime for file in unbroken.glob("model_0*/state.json"))
        span = STEPS_A_KILL * (saves[-1] - saves[-2])

        moments: Counter[str] = Counter()
        command += [*further, f"--out={killed}"]
        for _ in range(arguments.kills):
            in_training = rng.random() < 0.8
            wait = rng.uniform(0, span if in_training else 3)
            moments[kill_once(command, killed, wait, in_training)] += 1
        reached = len(records(killed))
        subprocess.run(command, check=True, capture_output=True)
        (losses, files), expected = result(killed), result(unbroken)

    print(f"{arguments.kills} kills in the first {reached} of {steps} steps: {dict(moments)}")
    print(f"the same {len(losses)} losses: {losses == expected[0]}")
    print(f"the same bytes in {len(files)} files: {files == expected[1]}")
    return int((losses, files) != expected)


if __name__ == "__main__":
    sys.exit(main())
