"""torchft, with each rank a replica: allfold run --ranks 2 -- python with_torchft.py allfold

torchft listens on every interface. `scripts/test-frameworks torchft` runs this with no network.
"""

import os
import sys

import tiny_gpt2
import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

from allfold.torch.torchft import ProcessGroupAllfold

GROUPS = {"allfold": ProcessGroupAllfold, "gloo": torchft.ProcessGroupGloo}


def main(backend: str) -> None:
    rank = int(os.environ["RANK"])
    # A real job's lighthouse is a process of its own, which outlives any replica.
    lighthouse = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    _server = LighthouseServer(lighthouse, tiny_gpt2.RANKS) if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    model = tiny_gpt2.build()
    adam = tiny_gpt2.optimizer(model)

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=GROUPS[backend](),
        state_dict=lambda: {"model": model.state_dict(), "optimizer": adam.state_dict()},
        load_state_dict=load,
        min_replica_size=tiny_gpt2.RANKS,
        init_sync=False,  # The replicas start from one seed.
        replica_id=f"replica_{rank}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
    )
    replica, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, adam)
    batches = list(torch.utils.data.DataLoader(tiny_gpt2.dataset()[rank :: tiny_gpt2.RANKS], tiny_gpt2.BATCH))
    while (step := manager.current_step()) < tiny_gpt2.STEPS:
        optimizer.zero_grad()
        replica(**batches[step]).loss.backward()
        optimizer.step()
    print(tiny_gpt2.summary(model))
    manager.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
