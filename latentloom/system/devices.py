"""What differs from one kind of device to the next. docs/engines.md is checked against it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["cuda", "hpu", "mps", "cpu"]


class Device(NamedTuple):
    compiler: str  # torch.compile's back end
    process_group: str
    ray_resource: str | None
    is_tuned: bool  # whether the fast paths of docs/speed.md were written for it
    skips_in_kernel: bool  # whether its fused AdamW takes a divisor and a skip
    compiles_blocks: bool = True  # or only the layers that gain


DEVICES: dict[Kind, Device] = {
    "cuda": Device("inductor", "nccl", "GPU", is_tuned=True, skips_in_kernel=True),
    "hpu": Device("hpu_backend", "hccl", "HPU", is_tuned=False, skips_in_kernel=False),
    "mps": Device("inductor", "gloo", None, is_tuned=False, skips_in_kernel=False),
    "cpu": Device(
        "inductor", "gloo", "CPU", is_tuned=True, skips_in_kernel=True, compiles_blocks=False
    ),
}
CHOICES = ("auto", *DEVICES)


@dataclass(frozen=True)
class Hardware:
    device: Kind
    name: str
    gpus: int = 0
    has_bf16: bool = False
    cannot_compile: str = ""  # the reason, if there is one
    unused_gpu: str = ""  # why a GPU that is present cannot be used, with the remedy
