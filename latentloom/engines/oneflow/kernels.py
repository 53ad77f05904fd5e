"""Steer OneFlow's built-in libraries away from their slowest CPU kernels."""

import os
import sys
from pathlib import Path


def choose_cpu_kernels() -> None:
    """Call this before importing OneFlow, which is when OpenBLAS chooses its kernels.

    Variables that the user has set are kept.
    """
    # The bundled OpenBLAS treats any processor newer than itself as one without AVX. Its newest
    # kernel is the one for Haswell.
    if sys.platform == "linux" and {"avx2", "fma"} <= set(
        Path("/proc/cpuinfo").read_text().split()
    ):
        os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")
    # The bundled oneDNN runs the broadcasts of every norm and bias in its reference loop, which is
    # a hundred times slower than OneFlow's own. That costs more than its faster softmax saves.
    os.environ.setdefault("ONEFLOW_ENABLE_ONEDNN_OPTS", "0")
