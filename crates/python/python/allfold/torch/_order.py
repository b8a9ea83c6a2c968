"""The order of collectives, when futures' callbacks make some of them.

NCCL runs a callback at the moment it is attached, so its calls come before the caller's next one. Here a
callback runs later, on another thread. To keep that order it takes a `Slot` when it is attached: the
calls that it makes are queued there, and the caller's later calls are held until it has returned.
"""

import heapq
import itertools
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from allfold.torch._threads import Worker

# Ranks may use different groups in different orders, so a call waits only this long for another group's
# callback, unless that group's callbacks are known to use this one.
OTHER_GROUP_SECONDS = 5.0

_OVERTAKEN = (
    "a callback of another group's future made a call after the caller's later calls had begun, so "
    "ranks may disagree on their order; wait for the future first, or give the callback a group of its own"
)


class _Current(threading.local):
    slot: "Slot | None" = None


current = _Current()
# The slots that have not ended, by number, oldest first.
pending: OrderedDict[int, "Slot"] = OrderedDict()
# Calls and slots are numbered together, in program order.
_numbers = itertools.count()
# Guards all of the above, and every slot and queue.
_lock = threading.RLock()


class Slot:
    """A place in the order of calls, kept for `job`, which runs callbacks of a future of `source`.

    It holds back the later calls of `source`. With `holds_other_groups`, it also holds back those that
    this thread makes in other groups.
    """

    def __init__(self, source: "CallQueue", job: Callable[[], None], holds_other_groups: bool) -> None:
        self.source = source
        self.holds_other_groups = holds_other_groups
        self.caller = threading.get_ident()
        self.held: set[CallQueue] = set()
        self.overtaken_in: set[CallQueue] = set()
        self._job: Callable[[], None] | None = job
        with _lock:
            self.number = next(_numbers)
            pending[self.number] = self

    def run(self) -> None:
        """Run the job here, unless another thread has taken it."""
        with _lock:
            job, self._job = self._job, None
        if job is None:
            return
        outer, current.slot = current.slot, self
        try:
            job()
        finally:
            current.slot = outer
            with _lock:
                pending.pop(self.number, None)
                for calls in self.held:
                    calls.wake()


class CallQueue:
    """Runs a group's collectives that need Python, in program order, on a thread that the first starts."""

    def __init__(self, abort: Callable[[str], None]) -> None:
        self.callbacks = Worker()
        # How long a call may be held, in seconds.
        self.timeout = threading.TIMEOUT_MAX
        self._abort = abort
        # Each job with its slot's number (or else its own), its own number, and its caller's thread.
        self._heap: list[tuple[int, int, int, Callable[[], None]]] = []
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="allfold-torch-collectives", daemon=True)
        # Whether calls wait for another group's slots: yes once one has made a call here, no once
        # one has outlasted `OTHER_GROUP_SECONDS`.
        self._follows: dict[CallQueue, bool] = {}
        self._is_ordered = True
        self._stopped = False

    def submit(self, job: Callable[[], None]) -> None:
        """Queue `job`, or run it here if the thread has been stopped."""
        slot = current.slot
        with _lock:
            if not self._stopped:
                number = next(_numbers)
                if slot is None:
                    heapq.heappush(self._heap, (number, number, threading.get_ident(), job))
                else:
                    if self in slot.overtaken_in:
                        self._fail(_OVERTAKEN)
                    self._follows[slot.source] = True
                    heapq.heappush(self._heap, (slot.number, number, slot.caller, job))
                if self._thread.ident is None:
                    self._thread.start()
                self._wakes.put(None)
                return
        job()

    def is_held(self) -> bool:
        """Whether slots keep this thread from making a call now. If not, the call counts as begun."""
        with _lock:
            return current.slot is not None or self._holder(next(_numbers), threading.get_ident()) is not None

    def wake(self) -> None:
        self._wakes.put(None)

    def stop(self) -> None:
        """Run the queued jobs, waiting for no slot, and end the thread."""
        with _lock:
            self._is_ordered, self._stopped = False, True
        self.wake()
        if self._thread.ident is not None:
            self._thread.join()

    def _serve(self) -> None:
        last_holder, held_since = None, 0.0
        while True:
            job = holder = None
            with _lock:
                if self._heap:
                    number, _, caller = self._heap[0][:3]
                    if not pending or (holder := self._holder(number, caller)) is None:
                        job = heapq.heappop(self._heap)[-1]
                elif self._stopped:
                    return
            if job is not None:
                job()
            elif holder is None:
                self._wakes.get()
            else:
                held_since = held_since if holder is last_holder else time.monotonic()
                self._wait_for(holder, held_since)
            last_holder = holder

    def _holder(self, number: int, caller: int) -> Slot | None:
        """The slot that a call must wait for. If there is none, the call overtakes its caller's others."""
        overtaken = []
        for slot in pending.values():
            if slot.number >= number or not self._is_ordered:
                break
            is_callers = slot.caller == caller
            if slot.source is self or (
                is_callers and self._follows.get(slot.source, slot.holds_other_groups)
            ):
                slot.held.add(self)
                return slot
            if is_callers:
                overtaken.append(slot)
        for slot in overtaken:
            slot.overtaken_in.add(self)
        return None

    def _wait_for(self, slot: Slot, since: float) -> None:
        is_needed = slot.source is self or slot.source in self._follows
        seconds = min(self.timeout, threading.TIMEOUT_MAX) if is_needed else OTHER_GROUP_SECONDS
        try:
            self._wakes.get(timeout=max(seconds - (time.monotonic() - since), 0))
        except queue.Empty:
            with _lock:
                if is_needed:
                    self._fail(f"a call waited {seconds:g} s for an earlier future's callback to return")
                else:
                    self._follows.setdefault(slot.source, False)

    def _fail(self, reason: str) -> None:
        """Every call now fails at once, so none needs to wait."""
        self._abort(reason)
        self._is_ordered = False


def wait_for_slots(deadline: float) -> None:
    """Wait until every slot has ended, or `time.monotonic()` reaches `deadline`."""
    while pending and time.monotonic() < deadline:
        time.sleep(0.001)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
