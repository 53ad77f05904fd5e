"""Find the fastest settings under which a run should fit its device."""

import dataclasses
from typing import NamedTuple

from latentloom.engines.interface import TrainingPeaks
from latentloom.runs.job import Job
from latentloom.runs.plan import Plan, make_plan
from latentloom.runs.savings import frozen_bytes, lossy_savings, with_less_memory
from latentloom.training.traces import Traces

GIB = 2**30
# What a trace does not see: CUDA's context and workspaces, and the allocator's fragmentation.
RESERVED_BYTES, FRAGMENTED_SHARE = GIB, 0.05
# The RAM of the launcher and of a rank, with their libraries and a tensor that is being read.
PROCESS_BYTES = 2 * GIB


class Forecast(NamedTuple):
    """The bytes of tensors on each device under `plan`, and the RAM that each rank needs."""

    plan: Plan
    loading: int
    training: int
    ram: int
    encoding: int = 0  # to fill the cache
    sampling: int = 0
    flags: str = ""  # the lossy settings that this forecast assumes

    @property
    def fits(self) -> bool:
        return max(self.loading, self.training) <= room_for_tensors(self.plan)


def room_for_tensors(plan: Plan) -> int:
    return int(plan.hardware.memory * (1 - FRAGMENTED_SHARE)) - RESERVED_BYTES


def forecasts(job: Job, ram: int) -> list[Forecast]:
    """The job's forecast. If that exceeds the device or `ram`, also a lossy one that fits."""
    traces, room = Traces(job), room_for_tensors(job.plan)
    plan = _fastest(traces, job, room, with_samples=True) or _fastest(traces, job, room)
    own = _forecast(traces, job, plan or _ladder(job)[-1])
    if own.fits and own.ram <= ram:
        return [own]
    for flags, settings in lossy_savings(job.settings, plan := job.plan):
        changed = make_plan(settings, plan.engine, plan.hardware, plan.ranks, plan.samples)
        lossy = dataclasses.replace(job, settings=settings, plan=changed)
        if found := _fastest(traces, lossy, room):
            peaks = traces.training(dataclasses.replace(lossy, plan=found))
            other = Forecast(found, peaks.loading, peaks.training, _ram(found, peaks), flags=flags)
            if other.ram <= ram:
                return [own, other]
    return [own]


def _ladder(job: Job) -> list[Plan]:
    """The plans that "auto" allows, from the fastest to the leanest."""
    plans = [job.plan]
    while leaner := with_less_memory(plans[-1], job.settings):
        plans.append(leaner[0])
    return plans


def _fastest(traces: Traces, job: Job, room: int, with_samples: bool = False) -> Plan | None:
    """A trace takes seconds, so a plan is traced only if a lower bound of its peak fits."""
    sampling = traces.sampling(job).lean if with_samples else 0
    last: tuple[Plan, TrainingPeaks] | None = None
    for plan in _ladder(job):
        least = _weights(traces, job, plan), _inferred(*last, plan) if last else 0
        if max(least) <= room:
            last = plan, (peaks := traces.training(dataclasses.replace(job, plan=plan)))
            if max(peaks.loading, peaks.training, peaks.between_steps + sampling) <= room:
                return plan
    return None


def _weights(traces: Traces, job: Job, plan: Plan) -> float:
    """The least that the weights, their gradients and the optimizer's state take."""
    settings, counts = job.settings, traces.counts(job)
    shards = plan.ranks if plan.zero_stage else 1
    if not job.method.is_full:
        frozen = counts.denoiser * frozen_bytes(settings, plan) * (1 - plan.offloaded_share)
        return frozen / shards
    weight = 2 if settings.model.trained_precision == "bf16" else 4
    each = weight * (1 if settings.train.fused_backward else 2) + settings.optim.state_bytes
    return counts.trained * each / shards


def _inferred(traced: Plan, peaks: TrainingPeaks, plan: Plan) -> float:
    """A lower bound of the peak of `plan`, from the trace of a faster one."""
    if plan.zero_stage != traced.zero_stage:
        return 0
    resident = peaks.between_steps * (1 - plan.offloaded_share) / (1 - traced.offloaded_share)
    # An offloaded block is checkpointed too.
    is_alike = plan.checkpointed_share == traced.checkpointed_share and (
        plan.checkpointed_share == 1 or plan.offloaded_share == traced.offloaded_share
    )
    working = (peaks.training - peaks.between_steps) * plan.micro_batch / traced.micro_batch
    return resident + working * is_alike


def _forecast(traces: Traces, job: Job, plan: Plan) -> Forecast:
    planned = dataclasses.replace(job, plan=plan)
    peaks, encoding, sampling = traces.training(planned), traces.encoding(job), 0
    if job.sample_prompts:
        fast, lean = (peaks.between_steps + more for more in traces.sampling(job))
        plan = dataclasses.replace(plan, lean_samples=fast > room_for_tensors(plan))
        sampling = lean if plan.lean_samples else fast
    ram = _ram(plan, peaks, max(encoding, sampling))
    return Forecast(plan, peaks.loading, peaks.training, ram, encoding, sampling)


def _ram(plan: Plan, peaks: TrainingPeaks, on_device: int = 0) -> int:
    in_ram = max(on_device, peaks.training) if plan.hardware.device == "cpu" else 0
    return PROCESS_BYTES + peaks.host + in_ram
