"""Build the model under mock-torch, move it to its devices, and wrap it in an engine."""

import oneflow as flow

from latentloom.data.encodings import Encode
from latentloom.engines.interface import Engine
from latentloom.engines.oneflow import mock
from latentloom.engines.oneflow.eager import EagerEngine
from latentloom.engines.oneflow.graph import GraphEngine
from latentloom.engines.oneflow.placement import Placement
from latentloom.runs.job import Job


def create(job: Job, rank: int) -> Engine:
    mock.enable()
    from latentloom.model.building import build_model  # Its `import torch` must find the mock.

    if job.plan.hardware.device == "cuda":
        flow.cuda.empty_cache()  # A graph cannot reuse the memory that the encoders left.
        if job.plan.ranks > 1:
            _tune_communication(job)
    placement = Placement(job.plan)
    model = placement.module(build_model(job))
    return (GraphEngine if job.plan.compiled else EagerEngine)(job, model, placement)


def connect(job: Job) -> None:
    """Do nothing, because importing OneFlow has already connected the ranks."""


def encoders(job: Job) -> Encode:
    mock.enable()
    from latentloom.model.encoders import FrozenEncoders

    return FrozenEncoders(job.base, job.plan.hardware.device)


def _tune_communication(job: Job) -> None:
    train = job.settings.train
    flow.boxing.nccl.set_fusion_threshold_mbytes(train.nccl_fusion_threshold_mb)
    flow.boxing.nccl.set_fusion_max_ops_num(train.nccl_fusion_max_ops)
    if train.rdma_enabled and flow.env.get_node_size() > 1:
        flow.env.init_rdma()
