"""What torch's profiler and flight recorder see of the backend's calls."""

import json
import time
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch_ranks import meet, on_ranks, until

import allfold


def recorded() -> list[tuple[str, str]]:
    dump: Any = torch._C._distributed_c10d._dump_fr_trace_json
    entries = json.loads(dump(backend="allfold"))["entries"]
    return [(entry["profiling_name"].split()[0], entry["state"]) for entry in entries]


@on_ranks(2)
def test_the_profiler_has_a_span_for_the_whole_of_each_call() -> None:
    tensor, other = torch.ones(4), torch.ones(4)
    if dist.get_rank() == 1:
        meet("started")
        time.sleep(0.5)
        dist.send(other, 0)
        dist.all_reduce(tensor)
        dist.all_gather([tensor, other], torch.ones(4))
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        works = [dist.all_reduce(tensor, async_op=True), dist.irecv(other, 1)]
        meet("started")
        for work in works:
            work.wait()
        dist.all_gather([tensor, other], torch.ones(4))
    spans = {it.name: it.time_range.elapsed_us() for it in profile.events() if it.name.startswith("allfold:")}
    assert spans.keys() == {"allfold:all_reduce", "allfold:recv", "allfold:all_gather"}
    assert min(spans["allfold:all_reduce"], spans["allfold:recv"]) > 450_000


@pytest.mark.torch_since("2.16")
@on_ranks(2)
def test_the_flight_recorder_tells_calls_that_completed_from_those_in_flight() -> None:
    tensor, other = torch.ones(4), torch.ones(4)
    dist.broadcast(tensor, 0)
    if dist.get_rank() == 1:
        meet("looked")
        dist.all_reduce(tensor)
        dist.send(other, 0)
        return
    works = [dist.all_reduce(tensor, async_op=True), dist.irecv(other, 1)]
    names = ["allfold:broadcast", "allfold:all_reduce", "allfold:recv"]
    assert recorded() == list(zip(names, ["completed", "scheduled", "scheduled"], strict=True))
    meet("looked")
    until(lambda: recorded()[1] == ("allfold:all_reduce", "completed"))
    assert [work.get_future_result().wait() for work in works] == [0, 0]
    until(lambda: recorded() == [(name, "completed") for name in names])


@pytest.mark.torch_since("2.16")
@on_ranks(2)
def test_a_call_that_failed_is_not_recorded_as_completed() -> None:
    if dist.get_rank() == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.1)
        work = dist.group.WORLD.allreduce([torch.ones(4)], options)
        with pytest.raises(allfold.DeadlineError):
            work.wait()
        with pytest.raises(Exception, match="timed out"):
            work.get_future_result().wait()
        assert recorded() == [("allfold:all_reduce", "scheduled")]
    meet("failed")
