"""What OneFlow can run on here."""

import oneflow as flow

from latentloom.engines.interface import Hardware


def probe() -> Hardware:
    if flow.cuda.is_available():
        return Hardware("cuda", flow.cuda.get_device_name(0), flow.cuda.device_count())
    return cpu()


def cpu() -> Hardware:
    return Hardware("cpu", "CPU")
