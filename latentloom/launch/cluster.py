"""Where the ranks run and how they meet."""

import os
import socket
from dataclasses import dataclass

from latentloom.engines.interface import Hardware
from latentloom.errors import UserError

LIBAI_PORT = 12345


@dataclass(frozen=True)
class Cluster:
    ranks_here: int
    nodes: int
    node_rank: int
    address: str
    port: int

    @classmethod
    def from_environment(cls, ranks_here: int, hardware: Hardware) -> "Cluster":
        """Reads NODE, NODE_RANK, ADDR and PORT, as LiBai's train.sh does."""
        if ranks_here < 1:
            raise UserError(f"--nproc must be at least 1, not {ranks_here}.")
        if 0 < hardware.gpus < ranks_here:
            raise UserError(
                f"{ranks_here} ranks need as many GPUs, and there are {hardware.gpus}. Lower "
                "--nproc; train.num_accumulation_steps keeps the global batch."
            )
        nodes, node_rank = _number("NODE", 1, 1, 2**16), _number("NODE_RANK", 0, 0, 2**16)
        if node_rank >= nodes:
            raise UserError(f"NODE_RANK ({node_rank}) must be below NODE ({nodes}).")
        address = os.environ.get("ADDR") or "127.0.0.1"
        # On one machine nobody else needs to know the port, so any free one will do.
        port = _number("PORT", LIBAI_PORT if nodes > 1 else 0, 0, 2**16 - 1)
        if node_rank == 0 and ranks_here * nodes > 1:
            port = _free(port)
        return cls(ranks_here, nodes, node_rank, address, port)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_here

    def environments(self) -> dict[str, dict[str, str]]:
        """For each rank here, by name: the variables that torchrun would set."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = os.environ.get("OMP_NUM_THREADS") or max(1, (cores or 1) // self.ranks_here)
        found = {}
        for local_rank in range(self.ranks_here):
            rank = self.node_rank * self.ranks_here + local_rank
            meeting = {"MASTER_ADDR": self.address, "MASTER_PORT": self.port, "RANK": rank}
            meeting |= {
                "WORLD_SIZE": self.ranks,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": self.ranks_here,
                "OMP_NUM_THREADS": threads,
            }
            found[f"rank{rank}"] = {k: str(v) for k, v in meeting.items()} if self.ranks > 1 else {}
        return found


def refuse_outer_launcher() -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
        raise UserError(
            "RANK and WORLD_SIZE are set, as by torchrun, but latentloom starts its own ranks. "
            "Run it directly, with --nproc."
        )


def _number(variable: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise UserError(f"{variable} must be a whole number from {least} to {most}, not {text!r}.")
    return int(text)


def _free(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise UserError(
                f"Cannot use port {port}: {error.strerror}. Set PORT to a free one."
            ) from None
        return int(probe.getsockname()[1])
