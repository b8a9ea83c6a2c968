"""The `allfold` command."""

import signal
import sys

from allfold import _native

# With `-m`, a module in the working folder could stand in for this package, and Python 3.10 has no `-P`.
_SAME_COMMAND = (
    "import sys; sys.path[:] = filter(None, sys.path); from allfold.__main__ import main; sys.exit(main())"
)


def main() -> int:
    """Run the command, and return its status."""
    # Python's handler only sets a flag, which the command would never look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.executable, ["-c", _SAME_COMMAND], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
