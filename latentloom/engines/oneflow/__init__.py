"""The OneFlow engine: diffusers under mock-torch, with the whole step in one nn.Graph."""

from latentloom.engines.oneflow.kernels import choose_cpu_kernels

choose_cpu_kernels()  # This must run before any module in this package imports OneFlow.
