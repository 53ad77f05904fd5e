"""Plan a run's memory before it starts, and report the forecast."""

import logging
import pickle
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from latentloom.launch.failures import ChildFailed
from latentloom.launch.processes import run_alone
from latentloom.runs import memory_plan
from latentloom.runs.job import Job
from latentloom.runs.plan import Plan
from latentloom.training.memory_planner import GIB, Forecast, forecasts, room_for_tensors

log = logging.getLogger(__name__)


def planned(job: Job, is_dry_run: bool = False) -> tuple[dict[str, Any], list[str]]:
    """The changes to the job's plan that should make it fit, and lines that explain them."""
    plan, remembered = job.plan, memory_plan.recall(job)
    if remembered or not (plan.hardware.memory and plan.traits.plans_memory):
        return remembered, []
    log.info("Predicting how much memory the run needs.")
    ram = psutil.virtual_memory().total
    try:
        found = _in_a_child(job, ram)
    except ChildFailed as failure:
        if is_dry_run:
            raise
        cause = failure.details.strip().rpartition("\n")[2] or failure.summary
        return {}, [f"warning: Memory use cannot be predicted ({cause}). Starting without a plan."]
    return memory_plan.changes_in(found[0].plan), _report(job, ram, *found)


def _in_a_child(job: Job, ram: int) -> list[Forecast]:
    """A trace imports the model's libraries, which would stay in the launcher's RAM."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_alone(partial(_write_forecasts, job, ram, file := Path(folder, "forecasts")))
        found: list[Forecast] = pickle.loads(file.read_bytes())
    return found


def _write_forecasts(job: Job, ram: int, file: Path) -> None:
    file.write_bytes(pickle.dumps(forecasts(job, ram)))


def _report(job: Job, ram: int, own: Forecast, lossy: Forecast | None = None) -> list[str]:
    plan, room = own.plan, room_for_tensors(own.plan)
    lean = ", one image at a time and decoded in tiles" * plan.lean_samples
    rows = {
        "encoding": own.encoding and _gib(own.encoding),
        "loading": _gib(own.loading),
        "training": _gib(own.training),
        "sampling": own.sampling and _gib(own.sampling) + lean,
        "RAM": f"about {_gib(own.ram)}" + " for each rank" * (plan.ranks > 1),
        "settings": _savings(plan) if own.fits else None,
    }
    lines = [
        f"Memory, predicted for {plan.hardware.memory / GIB:.3g} GB, which has room for "
        f"{_gib(max(0, room))} of tensors",
        *(f"  {name:<10} {value}" for name, value in rows.items() if value),
    ]
    if not own.fits:
        even = f", even with {_savings(plan)}" * bool(plan.memory_savings)
        lines.append(f"warning: The run will probably not fit{even}.")
    elif own.sampling > room:
        lines.append("warning: The samples will probably not fit. Lower train.samples.size.")
    if own.encoding > room:
        lines.append("warning: Encoding the data will probably not fit. Try a smaller --size.")
    if own.ram > ram:
        lines.append(f"warning: This machine has only {_gib(ram)} of RAM.")
    if lossy:
        lines += [
            f"It should fit in {_gib(lossy.training)}, with about {_gib(lossy.ram)} of RAM, if you "
            "add this, which changes the losses:",
            f"  {lossy.flags}",
        ]
    elif not own.fits:
        lora = ", or a LoRA" * job.method.is_full
        lines.append(f"No setting makes it fit. Try a smaller batch or --size{lora}.")
    return lines


def _savings(plan: Plan) -> str:
    """A later amount of one saving replaces the earlier one."""
    latest = {"".join(filter(str.isalpha, name)): name for name in plan.memory_savings}
    return ", ".join(latest.values()) or "the config's own"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
