"""Gives each callback on a collective's future its slot in the order of calls.

Torch hands its caller a future of its own making, and does not tell a backend when a callback is attached.
So the functions that make futures and attach callbacks are wrapped. Other futures pass straight through.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.futures import Future

from allfold.torch._order import Slot, current

_T = TypeVar("_T")


class Origin(NamedTuple):
    """The slot that completes a future, and the GPUs that its value may be on."""

    slot: Slot
    gpus: list[Any]


class _Latest(threading.local):
    origin: Origin | None = None


_latest = _Latest()
_origins: weakref.WeakKeyDictionary[Future[Any], Origin] = weakref.WeakKeyDictionary()


def note_origin(future: Future[Any], origin: Origin) -> None:
    """Say where the future comes from that a `Work` is about to return, perhaps by way of torch."""
    _latest.origin = _origins[future] = origin


def failable(promise: Future[_T]) -> Future[_T]:
    """A future that follows `promise`, and whose error C++ sees as one. Before 2.16 it would see a result."""
    if hasattr(promise, "_set_exception"):
        return promise
    return promise.then(lambda done: done.value())


def on_their_gpu(gpus: list[Any]) -> contextlib.AbstractContextManager[object]:
    """For completing a future, whose callbacks get the GPU that was current then.

    On a new thread that is GPU 0, where each rank would make a context.
    """
    return torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext()


def settle(future: Future[Any]) -> None:
    """Wait for its value or its error."""
    with contextlib.suppress(Exception):
        future.wait()


@functools.cache
def order_callbacks() -> None:
    native: Any = torch._C
    work = native._distributed_c10d.Work
    work.get_future = _noting_origin(work.get_future)
    native.Future.then = _taking_a_slot(native.Future.then)
    native.Future.add_done_callback = _taking_a_slot(native.Future.add_done_callback)
    native._collect_all = _keeping_last_origin(native._collect_all)


def _noting_origin(original: Callable[[Any], Future[Any]]) -> Callable[[Any], Future[Any]]:
    # Under any other name, pybind11 would take this for a subclass's override, and call it without end.
    def get_future(work: Any) -> Future[Any]:
        _latest.origin = None
        future = original(work)
        if _latest.origin is not None:
            _origins[future] = _latest.origin
        return future

    return get_future


def _taking_a_slot(original: Callable[..., Any]) -> Callable[..., Any]:
    def attach(future: Future[Any], callback: Callable[[Future[Any]], object]) -> Any:
        origin = _origins.get(future)
        if origin is None or future.done() or not callable(callback):
            return original(future, callback)
        if current.slot is not None:
            # A callback's own callbacks run at once, within its slot.
            if origin.slot.number < current.slot.number:
                settle(future)
            return original(future, callback)

        def run(_: object) -> object:
            settle(future)
            return callback(future)

        # Going through a second future leaves errors and CUDA streams to torch.
        trigger: Future[None] = Future(devices=origin.gpus)
        chained = original(trigger, run)

        def complete() -> None:
            with on_their_gpu(origin.gpus):
                trigger.set_result(None)

        slot = Slot(origin.slot.source, complete, holds_other_groups=True)
        slot.source.callbacks.submit(slot.run)
        if chained is not None:
            _origins[chained] = Origin(slot, origin.gpus)
        return chained

    return attach


def _keeping_last_origin(original: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    def collect_all(futures: list[Future[Any]]) -> Future[Any]:
        collected = original(futures)
        awaited = [future for future in futures if not future.done()]
        if awaited and all(future in _origins for future in awaited):
            _origins[collected] = max((_origins[future] for future in awaited), key=lambda it: it.slot.number)
        return collected

    return collect_all
