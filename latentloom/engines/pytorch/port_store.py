"""torchrun uses its port for its own store, so the first launcher publishes another port there."""

from torch.distributed import TCPStore

_KEY = "latentloom/port"


class PortStore:
    def __init__(self, address: str, port: int) -> None:
        self._store = TCPStore(address, port)

    def post(self, port: int) -> None:
        self._store.set(_KEY, str(port))

    def read(self) -> int:
        """Wait until the port has been posted, and return it."""
        return int(self._store.get(_KEY))
