"""Closes every communicator when the process ends, so that what it has sent is delivered."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

_closers: list[Callable[[BaseException | None], None]] = []
# `multiprocessing` runs the finalisers with higher priorities first, and they may still make calls.
_LAST = -(1 << 30)
# Process ids, since a child inherits these.
_watched_process: int | None = None
_closing_process: int | None = None


def register(close: Callable[[BaseException | None], None]) -> None:
    """Have `close` called at exit, with the uncaught exception if there is one. The newest goes first."""
    _closers.append(close)


def watch_multiprocessing() -> None:
    """Called when a job is joined. A forked `multiprocessing` child ends without running `atexit`."""
    global _watched_process
    if "multiprocessing.util" not in sys.modules or _watched_process == os.getpid():
        return
    from multiprocessing import util

    _watched_process = os.getpid()
    _add_finaliser()
    # A fork server's child forgets its finalisers after it has imported the main module.
    util.register_after_fork(sys.modules[__name__], _add_finaliser)
    if util.is_exiting():
        _close_after_threads()


def _add_finaliser(_: object = None) -> None:
    from multiprocessing import util

    util.Finalize(None, _close_after_threads, exitpriority=_LAST)


def _close(uncaught: BaseException | None) -> None:
    while _closers:
        _closers.pop()(uncaught)


def _close_after_threads() -> None:
    global _closing_process
    import multiprocessing

    # Neither tells alone: a child may change its start method, and inherits its parent's arguments.
    method = multiprocessing.get_start_method(allow_none=True)
    is_spawned = method == "spawn" and "--multiprocessing-fork" in sys.orig_argv
    if multiprocessing.parent_process() is None or is_spawned or _closing_process == os.getpid():
        return
    _closing_process = os.getpid()
    error = sys.exc_info()[1]
    uncaught = None if isinstance(error, SystemExit) else error

    def close() -> None:
        while threads := _working_threads() - {threading.current_thread()}:
            threads.pop().join()
        _close(uncaught)

    # After its finalisers the child waits for its threads, which may still make calls.
    if _working_threads():
        threading.Thread(target=close, name="allfold-exit", daemon=False).start()
    else:
        _close(uncaught)


def _working_threads() -> set[threading.Thread]:
    """Those that keep the process alive, but for the main thread."""
    return {it for it in threading.enumerate() if it.is_alive() and not it.daemon} - {threading.main_thread()}


# Registered by `import allfold`, so that it runs after the handlers that the program registers later.
atexit.register(lambda: _close(getattr(sys, "last_value", None)))
