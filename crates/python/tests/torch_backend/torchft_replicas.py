"""Runs torchft over allfold. torchft listens everywhere, so give this a network namespace of its own."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import Connection

import pytest
import torch
import torch._dynamo  # Each replica's optimiser would import it.
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

import allfold
from allfold.torch.torchft import ProcessGroupAllfold

LONG = timedelta(seconds=60)
LIGHTHOUSE_PORT = 29510
CONTEXT = multiprocessing.get_context("fork")


def lighthouse() -> None:
    _server = LighthouseServer(f"127.0.0.1:{LIGHTHOUSE_PORT}", 2, 100, 10, 2000)
    signal.pause()


def replica(name: int, dies_at: int | None, results: Connection) -> None:
    torch.manual_seed(os.getpid())
    model = torch.nn.Linear(4, 1)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    manager = torchft.Manager(
        pg=ProcessGroupAllfold(LONG),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        replica_id=f"replica_{name}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{LIGHTHOUSE_PORT}",
    )
    ddp, optimiser = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, sgd)
    errors = []
    while manager.current_step() < 40:
        optimiser.zero_grad()
        inputs = torch.randn(16, 4)
        loss = (ddp(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        if manager.current_step() == dies_at:
            manager.wait_quorum()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimiser.step()
        if error := manager.errored():
            errors.append(str(error.original_exception))
    results.send((model.weight.tolist(), model.bias.tolist(), errors))
    signal.pause()  # The other replica may still need this one's store.


def start(*arguments: object) -> tuple[multiprocessing.Process, Connection]:
    results, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=replica, args=(*arguments, sender), daemon=True)
    process.start()
    return process, results


def check_training() -> None:
    CONTEXT.Process(target=lighthouse, daemon=True).start()
    (doomed, _), (_, survivor) = start(0, 10), start(1, None)
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL
    _, restarted = start(0, None)
    (*weights, errors), (*healed, _) = survivor.recv(), restarted.recv()
    assert weights == healed
    torch.testing.assert_close(torch.tensor(weights[0]), torch.ones(1, 4), atol=0.05, rtol=0)
    assert any("rank 0" in error for error in errors), errors


def check_errors() -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    groups = first, second = [ProcessGroupAllfold(LONG), ProcessGroupAllfold(LONG)]

    def configure(quorum: int) -> None:
        address = f"127.0.0.1:{store.port}/{quorum}"
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda rank: groups[rank].configure(address, "", rank, 2), range(2)))
        tensors = [torch.ones(2), torch.ones(2)]
        for work in [groups[rank].allreduce([tensors[rank]], dist.ReduceOp.SUM) for rank in range(2)]:
            work.wait()
        assert [tensor.tolist() for tensor in tensors] == [[2, 2]] * 2
        assert [group.errored() for group in groups] == [None, None]

    configure(1)
    stuck = first.allreduce([torch.ones(2)], dist.ReduceOp.SUM)
    first.abort()
    assert isinstance(first.errored(), allfold.AbortedError)
    assert not stuck.wait() and not stuck.is_success()
    for call in [stuck.get_future().wait, first.size, second.barrier(dist.BarrierOptions()).wait]:
        with pytest.raises(RuntimeError, match="process group was aborted"):
            call()
    assert isinstance(second.errored(), allfold.AbortedError)

    configure(2)
    first.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(allfold.DeadlineError):
        first.barrier(dist.BarrierOptions()).wait()
    assert isinstance(first.errored(), allfold.DeadlineError)

    first.set_timeout(timedelta(seconds=1))
    with pytest.raises(RuntimeError) as raised:
        first.configure(f"127.0.0.1:{store.port}/3", "", 0, 2)
    assert first.errored() is raised.value
    for group in groups:
        group.shutdown()


if __name__ == "__main__":
    check_training()  # First, since it forks.
    check_errors()
    print("passed")
