"""NVIDIA GPUs that are present and that a framework cannot use, and what to do about them."""

import os
import re
import subprocess
from collections.abc import Sequence

# By CUDA's major version: the first driver that runs it.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_QUERY = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
OTHER_BUILDS = "https://pytorch.org/get-started/locally/"


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all."""
    for architecture in architectures:
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", architecture):
            built = int(found[2]), int(found[3])
            is_portable = found[1] == "compute" and not found[4]
            if built == capability or (
                built < capability
                and found[4] != "a"
                and (is_portable or built[0] == capability[0])
            ):
                return True
    return False


def why_unused(framework: str, cuda: str | None) -> str:
    """For a framework that finds no GPU, and was built for this CUDA. "" if there is none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return ""
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    line = answer.stdout.strip().partition("\n")[0]
    if "version mismatch" in line:
        return "NVIDIA's driver has been updated and is not loaded yet. Restart the computer"
    if answer.returncode or "," not in line:
        return ""
    name, driver = (word.strip() for word in line.rsplit(",", 1))
    if cuda is None:
        return (
            f"this build of {framework} has no CUDA, and cannot use the {name}. "
            f"Install one that has, from {OTHER_BUILDS}"
        )
    oldest = _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < oldest:
        other = f", or install a build for an older CUDA from {OTHER_BUILDS}"
        return (
            f"the {name} has driver {driver}, and {framework}'s CUDA {cuda} needs {oldest} or "
            f"later. Update the driver{other if framework == 'PyTorch' else ''}"
        )
    return (
        f"{framework} cannot start CUDA {cuda} on the {name}, with driver {driver}. Check "
        "CUDA_VISIBLE_DEVICES, and update the driver or restart the computer"
    )
