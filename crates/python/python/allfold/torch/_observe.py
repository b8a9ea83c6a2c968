"""What torch's profiler and flight recorder are told of a call."""

import re
from collections.abc import Callable, Sized
from typing import Any, TypeVar

import torch
from torch.futures import Future
from torch.profiler import record_function

from allfold.torch import _is_old_torch

_Work = TypeVar("_Work", bound=torch.distributed.Work)

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled

# The groups that the flight recorder follows. It takes a call that returns no work to hang, so while there
# are any, blocking calls return one that has ended. Torch's own costs less than one in Python.
recorded_groups: Sized = getattr(torch.distributed.distributed_c10d._world, "pg_flight_recorder_hooks", ())
FINISHED: Any = None if _is_old_torch() else torch._C._distributed_c10d.FakeWork()

_SUCCESS = 0  # `WorkResult.SUCCESS`
# What `get_future_result` gives for every call that has succeeded.
SUCCEEDED: Future[int] = Future()
SUCCEEDED.set_result(_SUCCESS)


def span(name: str) -> record_function:
    """The profiler's span for a function of `_calls`, named as torch names that collective."""
    return record_function("allfold:" + re.sub("_(many|lists?|sparse)$", "", name))


def profiled(name: str, start: Callable[[], _Work]) -> _Work:
    """Start an asynchronous call, within a span that lasts until the call ends."""
    with span(name) as opened:
        work = start()
        opened._call_end_callbacks_on_future(work.get_future_result())
    return work


def report_end(result: Future[int], error: Exception | None) -> None:
    """Complete a future of `get_future_result`. C++ would read any number from Python as success."""
    if error is None:
        result.set_result(_SUCCESS)
    else:
        result.set_exception(error)  # type: ignore[arg-type]
