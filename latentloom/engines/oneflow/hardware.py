"""Detect the hardware that OneFlow can use on this machine."""

from latentloom.engines import nvidia
from latentloom.system.devices import Hardware
from latentloom.system.errors import UserError

# The CUDA version and the architectures of OneFlow 0.9's wheel. The wheel has no PTX, so kernels
# cannot be compiled for a newer GPU.
_CUDA, _ARCHITECTURES = "11.7", ("sm_60", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86")


def probe(wanted: str, gpus: range) -> Hardware:
    if wanted not in ("auto", "cuda", "cpu"):
        raise UserError(f"The oneflow engine does not run on {wanted}. Use --engine torch.")
    if wanted == "cpu" or nvidia.are_hidden():
        return Hardware("cpu", "CPU")
    import oneflow as flow  # This takes seconds, and a launcher needs it for nothing else.

    if not flow.cuda.is_available():
        return Hardware("cpu", "CPU", unused_gpu=nvidia.why_unused("OneFlow", _CUDA))
    count = flow.cuda.device_count()
    for index in (index for index in gpus if index < count):
        major, minor = flow.cuda.get_device_capability(index)
        if not nvidia.has_kernels((major, minor), _ARCHITECTURES):
            raise UserError(
                f"OneFlow has no kernels for the {flow.cuda.get_device_name(index)}: its compute "
                f"capability is {major}.{minor}, and OneFlow runs on 6.0 to 8.9. Use the torch "
                "engine, or pass --device cpu."
            )
    return Hardware("cuda", flow.cuda.get_device_name(min(gpus.start, count - 1)), count)
