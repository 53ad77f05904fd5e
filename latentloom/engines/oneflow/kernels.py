"""Steer OneFlow's built-in libraries away from their slowest CPU kernels."""

import os
import sys
from pathlib import Path


def choose_cpu_kernels() -> None:
    """OpenBLAS chooses when OneFlow is imported. A value that the user has set is kept."""
    # This OpenBLAS takes any processor that is newer than itself for one without AVX, and its
    # newest kernel is Haswell's.
    if sys.platform == "linux" and {"avx2", "fma"} <= set(
        Path("/proc/cpuinfo").read_text().split()
    ):
        os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")
    # This oneDNN does the broadcasts of every norm and bias in its reference loop, which is a
    # hundred times as slow as OneFlow's own. That costs more than its faster softmax saves.
    os.environ.setdefault("ONEFLOW_ENABLE_ONEDNN_OPTS", "0")
