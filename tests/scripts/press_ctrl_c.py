"""Press Ctrl-C in the Windows console of the process whose ID is the argument."""

import ctypes
import sys

CTRL_C, EVERY_PROCESS = 0, 0
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True)  # This process ignores it.
assert kernel.GenerateConsoleCtrlEvent(CTRL_C, EVERY_PROCESS)
