"""torchrun keeps its port for a store of its own. The first launcher leaves another port there."""

from torch.distributed import TCPStore

_KEY = "latentloom/port"


class PortStore:
    def __init__(self, address: str, port: int) -> None:
        self._store = TCPStore(address, port)

    def post(self, port: int) -> None:
        self._store.set(_KEY, str(port))

    def read(self) -> int:
        """Waits for it."""
        return int(self._store.get(_KEY))
