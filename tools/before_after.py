"""Draw before_after.png for a demo run of prior preservation: before_after.py RUN_DIR."""

import sys
from functools import partial
from pathlib import Path

from latentloom.evaluation.demo_sheet import draw_sheet
from latentloom.launch.processes import run_alone
from latentloom.runs.folder import RunFolder

run = RunFolder(Path(sys.argv[1]))
image = run.path / "before_after.png"
run_alone(partial(draw_sheet, run, image))
print(f"Before and after: {image}")
