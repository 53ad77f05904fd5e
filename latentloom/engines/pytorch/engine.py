"""One optimiser update in PyTorch."""

import os

import torch
import torch.distributed as dist

from latentloom.data.batches import Batch
from latentloom.engines.interface import MOMENTS, Outcome, TrainedState
from latentloom.engines.pytorch import sharding
from latentloom.engines.pytorch.average import Average
from latentloom.engines.pytorch.blocks import checkpoint_blocks, compile_blocks
from latentloom.job import Job
from latentloom.model.diffusion import build_model
from latentloom.model.encoders import FrozenEncoders
from latentloom.weights.files import Array

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchEngine:
    def __init__(self, job: Job, rank: int) -> None:
        self._plan, self._rank = job.plan, rank
        self._clip = job.settings.optim.params
        self._device = _device(job)
        if job.plan.ranks > 1:
            dist.init_process_group("nccl" if self._device.type == "cuda" else "gloo")
            self._hosts = dist.new_group(backend="gloo")  # Its messages wait for no GPU.
        self._dtype = DTYPES[job.plan.precision]

        self.model = build_model(job)
        if job.settings.train.activation_checkpoint.enabled:
            checkpoint_blocks(self.model.blocks())
        if job.plan.compiled:
            compile_blocks(
                self.model.blocks(), job.settings.graph.backend, job.settings.graph.debug
            )
        self._loss = sharding.distribute(self.model, job.plan, self._device)

        self._trained = self.model.trained()
        optim = job.settings.optim
        self._optimizer = torch.optim.AdamW(
            optim.groups(self._trained), betas=optim.betas, eps=optim.eps, fused=True
        )
        self._scaler = torch.GradScaler(self._device.type, enabled=self._dtype == torch.float16)
        saved, ema = job.saved_state(), job.settings.train.ema
        self._steps = saved.optimizer_steps if saved else 0
        self._restore(saved)
        self._average = (
            Average(self._trained, ema.on_cpu, saved.ema if saved else None)
            if ema.enabled
            else None
        )

    def update(self, batch: Batch, lr: float) -> Outcome:
        plan = self._plan
        total = torch.zeros((), device=self._device)
        for number, piece in enumerate(batch.split(plan.accumulation), start=1):
            tensors = [torch.from_numpy(array).to(self._device) for array in piece]
            with sharding.accumulating(self._loss, plan.zero_stage, number == plan.accumulation):
                with torch.autocast(self._device.type, self._dtype, plan.precision != "fp32"):
                    loss = self._loss(*tensors) / plan.accumulation
                self._scaler.scale(loss).backward()
            total += loss.detach()

        if plan.ranks > 1:
            dist.all_reduce(total)
        applied = self._step(total, lr)
        self._scaler.update()
        self._optimizer.zero_grad()
        return Outcome(float(total) / plan.ranks, applied)

    def average(self, decay: float) -> None:
        if self._average:
            self._average.update(decay)

    def gather(self, *numbers: int) -> list[list[int]]:
        table = [torch.tensor(numbers) for _ in range(self._plan.ranks)]
        if self._plan.ranks > 1:
            dist.all_gather(table, torch.tensor(numbers), self._hosts)
        return torch.stack(table, dim=1).tolist()

    def state(self, whole: bool = True) -> TrainedState:
        def arrays(tensors: dict[str, torch.Tensor]) -> dict[str, Array]:
            read = sharding.gathered if whole else sharding.local
            pieces = ((name, read(tensor.detach())) for name, tensor in tensors.items())
            return {name: x.cpu().numpy() for name, x in pieces if self._rank == 0 or not whole}

        trained, adam = self._trained, self._optimizer.state
        moments = {f"{name}.{m}": adam[p][m] for name, p in trained.items() for m in MOMENTS}
        ema: dict[str, Array] | None = None
        if self._average:
            ema = {}
            for name, piece in self._average.tensors.items():  # singly, as each may cross to a GPU
                ema |= arrays({name: sharding.joined_like(trained[name], piece)})
        scaler = self._scaler.state_dict()
        scale = (
            {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]} if scaler else None
        )
        return TrainedState(arrays(trained), arrays(moments), ema, self._steps, scale)

    def close(self) -> None:
        if self._plan.ranks > 1:
            dist.barrier()
            dist.destroy_process_group()

    def _step(self, loss: torch.Tensor, lr: float) -> bool:
        """The loss and the norm are global, so all ranks skip the same updates."""
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._trained.values())
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, self._clip.clip_grad_norm_type)
        if not (sharding.gathered(norm) + loss).isfinite():
            return False
        if self._clip.clip_grad_max_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._clip.clip_grad_max_norm, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._steps += 1
        return True

    def _restore(self, state: TrainedState | None) -> None:
        """Adam's state is made here even for a new run, whose first updates may be skipped."""
        for name, parameter in self._trained.items():
            adam = self._optimizer.state[parameter]
            adam["step"] = torch.tensor(float(self._steps), device=self._device)
            for moment in MOMENTS:
                if state:
                    whole = torch.tensor(state.moments[f"{name}.{moment}"])
                    adam[moment] = sharding.placed_like(parameter, whole)
                else:
                    adam[moment] = torch.zeros_like(parameter)
        if state and state.loss_scale and self._scaler.is_enabled():
            good_steps = int(state.loss_scale["good_steps"])
            saved = {"scale": state.loss_scale["scale"], "_growth_tracker": good_steps}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)


create = TorchEngine


def encoders(job: Job) -> FrozenEncoders:
    return FrozenEncoders(job.base, str(_device(job)))


def _device(job: Job) -> torch.device:
    device = torch.device(job.plan.hardware.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    return device
