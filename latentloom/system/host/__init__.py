"""What differs between operating systems. `posix` and `windows` define the same names."""

import sys

if sys.platform == "win32":
    from latentloom.system.host import windows as _own
else:
    from latentloom.system.host import posix as _own

IS_WINDOWS = sys.platform == "win32"

STOP_SIGNALS = _own.STOP_SIGNALS
KILLED, ABORTED = _own.KILLED, _own.ABORTED
DETACHED = _own.DETACHED
child_process = _own.child_process
become_child = _own.become_child
describe_exit = _own.describe_exit
peak_memory = _own.peak_memory

sync = _own.sync
read_at = _own.read_at
change_time_ns = _own.change_time_ns

quoted = _own.quoted
quoted_program = _own.quoted_program
