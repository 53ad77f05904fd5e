"""Connect every launcher of a job to the first."""

import logging
import socket
import time
from contextlib import suppress

from latentloom import engines
from latentloom.launch.cluster import Cluster, listen
from latentloom.launch.link import Link, Lost
from latentloom.system.errors import UserError
from latentloom.system.version import __version__

PATIENCE_SECONDS = 30 * 60  # as long as PyTorch's ranks wait for each other
_GREETING_SECONDS = 10

log = logging.getLogger(__name__)


def connect(cluster: Cluster) -> dict[int, Link]:
    """Return this launcher's links, keyed by the index of the launcher at the other end."""
    if cluster.launchers == 1:
        return {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    return {0: _join(cluster, deadline)} if cluster.index else _host(cluster, deadline)


def _terms(cluster: Cluster) -> dict[str, object]:
    return {
        "latentloom's version": __version__,
        "the number of machines": cluster.launchers,
        "--nproc": cluster.ranks_here,
    }


def _host(cluster: Cluster, deadline: float) -> dict[int, Link]:
    links: dict[int, Link] = {}
    with listen(0 if cluster.has_store else cluster.port) as server:
        if cluster.has_store:
            engines.port_store(cluster.address, cluster.port).post(server.getsockname()[1])
        else:
            log.info("Waiting on port %d for the others.", cluster.port)
        while missing := sorted(set(range(1, cluster.launchers)) - set(links)):
            server.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                link = Link(server.accept()[0])
            except TimeoutError:
                raise UserError(
                    f"Machines {missing} have not joined on port {cluster.port}. Check that "
                    "they run, and their ADDR and PORT."
                ) from None
            if (index := _admit(link, _terms(cluster), missing)) is not None:
                links[index] = link
    return dict(sorted(links.items()))


def _admit(link: Link, terms: dict[str, object], missing: list[int]) -> int | None:
    """Return the new launcher's index, or None if it is rejected.

    A rejected launcher can be started again, and those that have joined stay connected.
    """
    link.socket.settimeout(_GREETING_SECONDS)
    with suppress(Lost, TypeError, ValueError, KeyError):  # The client may be a port scanner.
        index, theirs = link.receive()
        faults = [
            f"{name} is {theirs[name]}, and {ours} on the first machine"
            for name, ours in terms.items()
            if theirs[name] != ours
        ] or [f"another has joined as number {index}"] * (index not in missing)
        link.send({"faults": faults})
        if not faults:
            link.socket.settimeout(None)
            return int(index)
        log.warning("Turned machine %s away: %s.", index, "; ".join(faults))
    link.socket.close()
    return None


def _join(cluster: Cluster, deadline: float) -> Link:
    board = engines.port_store(cluster.address, cluster.port) if cluster.has_store else None
    if not board:
        log.info("Joining the first machine at %s:%d.", cluster.address, cluster.port)
    while True:
        try:
            # Read the port on every try, because the stored one may be from before a restart.
            port = board.read() if board else cluster.port
            link = Link(socket.create_connection((cluster.address, port), _GREETING_SECONDS))
            link.socket.settimeout(6 * _GREETING_SECONDS)
            link.send([cluster.index, _terms(cluster)])
            faults = link.receive()["faults"]
            break
        except (OSError, Lost) as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"No launcher answers at {cluster.address}:{cluster.port} ({error!r}). "
                    "Check ADDR and PORT, and that the first machine runs."
                ) from None
            time.sleep(0.2)
    if faults:
        raise UserError(f"This machine cannot join the job: {'; '.join(faults)}.")
    link.socket.settimeout(None)
    return link
