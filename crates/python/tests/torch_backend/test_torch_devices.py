"""Which GPU is current when futures complete. Torch's choice of device is mocked, so no GPU is needed."""

import contextlib
import threading
from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist
from torch_ranks import TIMEOUT, meet, on_ranks

from allfold.torch import _futures, _work

GPU = torch.device("cuda", 3)


class Current(threading.local):
    device = torch.device("cuda", 0)


def pretend_outputs_are_on_a_gpu() -> Current:
    current = Current()

    @contextlib.contextmanager
    def device(gpu: torch.device) -> Iterator[None]:
        earlier, current.device = current.device, gpu
        yield
        current.device = earlier

    patch = pytest.MonkeyPatch()
    patch.setattr(torch.cuda, "device", device)
    patch.setattr(_work.Work, "_gpus", lambda _: [GPU])
    for module in [_work, _futures]:
        patch.setattr(module, "Future", lambda devices=None: torch.futures.Future())
    return current


@on_ranks(2)
def test_callbacks_run_with_the_outputs_gpu_current() -> None:
    current, tensor = pretend_outputs_are_on_a_gpu(), torch.ones(3)
    if dist.get_rank() == 1:
        meet("attached")
        dist.all_reduce(tensor)
        dist.send(tensor, 0)
        return
    works = [dist.all_reduce(tensor, async_op=True), dist.irecv(torch.ones(3), 1)]
    seen, ran = [], threading.Semaphore(0)

    def note(_: object) -> None:
        seen.append(current.device)
        ran.release()

    for work in works:
        work.get_future().add_done_callback(note)
    meet("attached")
    assert all(ran.acquire(timeout=TIMEOUT) for _ in works)
    assert seen == [GPU, GPU]
    assert current.device.index == 0
