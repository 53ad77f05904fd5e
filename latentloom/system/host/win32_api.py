"""The few calls to Windows that neither Python nor psutil offers."""

import sys

assert sys.platform == "win32"

import ctypes
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int64, c_size_t, c_void_p, sizeof
from ctypes.wintypes import DWORD, HANDLE
from typing import Any

# These are from winnt.h and winbase.h.
_JOB_ACCOUNTING, _JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 1, 9, 0x2000
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x101
_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _BACKUP_SEMANTICS = 0x80, 7, 3, 0x2000000
_FILE_BASIC_INFO = 0
_TICKS_BEFORE_1970, _NS_PER_TICK = 116444736 * 10**9, 100
_ENDING_SECONDS = 30

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
for _opens in (_kernel.CreateFileW, _kernel.CreateJobObjectW, _kernel.OpenProcess):
    _opens.restype = HANDLE


class _JobLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
        ("io_counters", c_int64 * 6),
        ("memory", c_size_t * 4),
    )


class _JobAccounting(ctypes.Structure):
    _fields_ = (
        ("times", c_int64 * 4),
        *((name, DWORD) for name in ("page_faults", "started", "active", "terminated")),
    )


class _FileTimes(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("created", "accessed", "written", "changed")),
        ("attributes", DWORD),
    )


@contextmanager
def job_around(pid: int) -> Iterator[None]:
    """Put a process and its future children in a job, which ends with this block.

    Windows also ends the job if this process is killed, because that closes the job's handle.
    """
    with ExitStack() as stack:
        job = stack.enter_context(_closing(_kernel.CreateJobObjectW(None, None)))
        limits, counts = _JobLimits(flags=_KILL_ON_JOB_CLOSE), _JobAccounting()
        _check(_kernel.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, *_buffer(limits)))
        with _closing(_kernel.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid)) as process:
            _check(_kernel.AssignProcessToJobObject(job, process))
        try:
            yield
        finally:
            _check(_kernel.TerminateJobObject(job, 1))
            # Until they are gone, the processes keep their files and their VRAM.
            deadline = time.monotonic() + _ENDING_SECONDS
            while time.monotonic() < deadline:
                _kernel.QueryInformationJobObject(job, _JOB_ACCOUNTING, *_buffer(counts), None)
                if not counts.active:
                    break
                time.sleep(0.01)


def change_time_ns(path: str) -> int:
    how = _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None
    with _closing(_kernel.CreateFileW(path, *how)) as file:
        times = _FileTimes()
        _check(_kernel.GetFileInformationByHandleEx(file, _FILE_BASIC_INFO, *_buffer(times)))
    ticks: int = times.changed or times.written  # FAT keeps no change time.
    return (ticks - _TICKS_BEFORE_1970) * _NS_PER_TICK


def allow_long_paths() -> None:
    """Lift the limit of 260 characters for this process, as Go's runtime does for its programs.

    The documented switch is in the registry, and only an administrator can set it.
    """
    if sys.getwindowsversion().build >= 15063:  # Earlier builds have no such flag.
        current_block = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
        current_block.restype = c_void_p
        ctypes.c_uint8.from_address(current_block() + 3).value |= 0x80  # IsLongPathAwareProcess


@contextmanager
def _closing(handle: int | None) -> Iterator[HANDLE]:
    _check(handle not in (None, HANDLE(-1).value))
    try:
        yield HANDLE(handle)
    finally:
        _kernel.CloseHandle(HANDLE(handle))


def _buffer(structure: ctypes.Structure) -> tuple[Any, int]:
    return byref(structure), sizeof(structure)


def _check(has_succeeded: object) -> None:
    if not has_succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
