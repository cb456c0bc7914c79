"""The `rankweave` command, which is compiled into the module."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would only note a Ctrl-C, for code that never runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["rankweave", *sys.argv[1:]])
