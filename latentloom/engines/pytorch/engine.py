"""One optimiser update in PyTorch."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from latentloom.data.batches import Batch
from latentloom.devices import DEVICES
from latentloom.engines.interface import Outcome, Pending, TrainedState
from latentloom.engines.pytorch import sharding, tuning
from latentloom.engines.pytorch.blocks import checkpoint_blocks, compile_blocks
from latentloom.engines.pytorch.hardware import DTYPES, claim
from latentloom.engines.pytorch.onnx_runtime import route_through_onnx_runtime
from latentloom.engines.pytorch.replay import Replay
from latentloom.engines.pytorch.stepper import Stepper
from latentloom.job import Job
from latentloom.model.building import build_model
from latentloom.model.encoders import FrozenEncoders
from latentloom.weights.files import Array

log = logging.getLogger(__name__)


class TorchEngine:
    def __init__(self, job: Job, rank: int) -> None:
        plan, graph = job.plan, job.settings.graph
        self._plan, self._rank, self._device = plan, rank, _device(job)
        self._owns_group = plan.ranks > 1 and not dist.is_initialized()  # Ray makes its own.
        if self._owns_group:
            dist.init_process_group(DEVICES[plan.hardware.device].process_group)
        if plan.ranks > 1:
            self._hosts = dist.new_group(backend="gloo")  # Its messages wait for no GPU.

        self.model = build_model(job)
        notes = tuning.tune(self.model, job, self._device)
        checkpoint_blocks(self.model.costliest_blocks(plan.recomputed))
        if plan.uses_onnx_runtime:
            route_through_onnx_runtime(self.model.unet)
        elif plan.compiled:
            arguments = tuning.compiler_arguments(job, self._device)
            blocks = self.model.blocks() + tuning.glue(self.model)
            compile_blocks(blocks, DEVICES[plan.hardware.device].compiler, graph.debug, **arguments)
        self._loss = sharding.distribute(self.model, plan, self._device)
        self._trained = self.model.trained()
        self._stepper = Stepper(job, self._trained, self._device)

        self._needs_rehearsal = plan.ranks > 2 and not plan.zero_stage
        self._tunes_memory = graph.tuned and self._device.type == "cpu"
        self._replay = None
        if self._device.type == "cuda" and plan.compiled and graph.cuda_graphs:
            if plan.ranks > 1 or not self._stepper.is_capturable:
                reason = "there are several ranks" if plan.ranks > 1 else "a step needs the host"
                notes.append(f"No CUDA graphs: {reason}.")
            else:
                self._replay = Replay(self._update, self._stepper.forget_gradients, self._device)
        for note in notes if rank == 0 else ():
            log.info("%s", note)

    def update(self, batch: Batch) -> Pending:
        staged = self._staged(batch)
        if self._needs_rehearsal:
            self._rehearse(self._sent(staged))
        report = self._replay(staged) if self._replay else self._update(self._sent(staged))
        if self._tunes_memory:
            tuning.keep_freed_memory()
            self._tunes_memory = False
        arrived = None
        if self._device.type == "cuda":
            report, arrived = report.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record()

        def outcome() -> Outcome:
            if arrived:
                arrived.synchronize()
            loss, applied = report.tolist()
            return Outcome(loss, bool(applied))

        return outcome

    def loss(self, batch: Batch) -> float:
        pieces = self._sent(self._staged(batch)).split(self._plan.accumulation)
        # Compiling every block again, without gradients, would cost more than it saved.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), self._autocast():
            total = torch.stack([self.model(*piece) for piece in pieces]).mean()
        sharding.reshard(self.model)
        return float(self._mean_over_ranks(total))

    def gather(self, *numbers: int) -> list[list[int]]:
        if self._plan.ranks == 1:
            return [[int(number)] for number in numbers]
        table = [torch.tensor(numbers) for _ in range(self._plan.ranks)]
        dist.all_gather(table, torch.tensor(numbers), self._hosts)
        return torch.stack(table, dim=1).tolist()

    def weights(self) -> dict[str, Array]:
        return self._arrays(self._trained, whole=True)

    def state(self, whole: bool = True) -> TrainedState:
        stepper, trained = self._stepper, self._trained
        ema: dict[str, Array] | None = None
        if stepper.average:
            ema = {}
            for name, piece in stepper.average.tensors.items():  # singly: each may cross to a GPU
                ema |= self._arrays({name: sharding.joined_like(trained[name], piece)}, whole)
        weights, moments = (self._arrays(x, whole) for x in (trained, stepper.optimizer.state()))
        return TrainedState(weights, moments, ema, int(stepper.steps), stepper.loss_scale())

    def close(self) -> None:
        if self._plan.ranks > 1:
            dist.barrier()
        if self._owns_group:
            dist.destroy_process_group()

    def _rehearse(self, batch: Batch) -> None:
        """A backward pass that is thrown away, so that a resumed run rounds as an unbroken one.

        DDP rearranges its buckets after its first. That changes the order in which the ranks'
        gradients are added, which matters from three ranks on.
        """
        with self._autocast():
            loss = self._loss(*batch.split(self._plan.accumulation)[0])
        loss.backward()
        self._stepper.forget_gradients()
        self._needs_rehearsal = False

    def _update(self, batch: Batch) -> torch.Tensor:
        """The loss, and 1 if the update was applied. Nothing here waits for the device."""
        plan, total = self._plan, torch.zeros((), device=self._device)
        for number, piece in enumerate(batch.split(plan.accumulation), start=1):
            with sharding.accumulating(self._loss, plan.zero_stage, number == plan.accumulation):
                with self._autocast():
                    loss = self._loss(*piece) / plan.accumulation
                (loss * self._stepper.scale).backward()
            total += loss.detach()
        total = self._mean_over_ranks(total)
        return torch.stack([total, self._stepper.step(total)])

    def _autocast(self) -> AbstractContextManager[Any]:
        precision = self._plan.precision
        return torch.autocast(self._device.type, DTYPES[precision], precision != "fp32", False)

    def _mean_over_ranks(self, value: torch.Tensor) -> torch.Tensor:
        if self._plan.ranks > 1:
            dist.all_reduce(value)
        return value / self._plan.ranks

    def _staged(self, batch: Batch) -> Batch:
        tensors = batch.map(torch.from_numpy)
        return tensors.map(torch.Tensor.pin_memory) if self._device.type == "cuda" else tensors

    def _sent(self, staged: Batch) -> Batch:
        return staged.map(lambda x: x.to(self._device, non_blocking=self._device.type == "cuda"))

    def _arrays(self, tensors: Mapping[str, torch.Tensor], whole: bool) -> dict[str, Array]:
        read = sharding.gathered if whole else sharding.local
        pieces = ((name, read(tensor.detach())) for name, tensor in tensors.items())
        return {name: x.cpu().numpy() for name, x in pieces if self._rank == 0 or not whole}


create = TorchEngine


def encoders(job: Job) -> FrozenEncoders:
    return FrozenEncoders(job.base, str(_device(job)))


def _device(job: Job) -> torch.device:
    """Called before any work, so that the cache is filled under the run's settings too."""
    tuning.configure_process(job)
    return claim(job.plan.hardware.device)
