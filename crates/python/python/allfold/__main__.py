"""The `allfold` command."""

import signal
import sys

from allfold import _native


def main() -> int:
    """Run the command, and return its status."""
    # Python's handler only sets a flag, which the command would never look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a module in the working folder from standing in for this package.
    return _native.run_command(sys.executable, ["-P", "-m", "allfold"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
