"""Network namespaces that stand for machines. None can reach anything but the others."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

# It holds its namespace open for as long as its input is.
_HOLD = "sh", "-c", "ip link set lo up && echo up && exec cat"


class Network:
    def __init__(self, pid):
        self.pid = pid
        self.prefix = "nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def enter(self):
        """Move this process in. It must have one thread."""
        for kind in ("user", "net"):
            with open(f"/proc/{self.pid}/ns/{kind}") as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                    raise OSError(os.strerror(ctypes.get_errno()))


@contextmanager
def _held(*start):
    with subprocess.Popen(
        [*start, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield Network(holder.pid)


def loopback_only():
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs ip and network namespaces")
    return _held("unshare", "-rn")


@contextmanager
def two_machines():
    """At 10.9.0.1 and 10.9.0.2, on one cable."""
    with ExitStack() as stack:
        first = stack.enter_context(loopback_only())
        second = stack.enter_context(_held(*first.prefix, "unshare", "-n"))
        first.ip(f"link add wire1 type veth peer name wire2 netns {second.pid}")
        for number, machine in enumerate((first, second), start=1):
            machine.ip(f"address add 10.9.0.{number}/24 dev wire{number}")
            machine.ip(f"link set wire{number} up")
        yield first, second
