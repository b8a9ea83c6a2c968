"""Ray Train, which starts the ranks itself: python with_ray.py allfold

Ray opens ports and asks for cloud metadata. `scripts/test-frameworks ray` runs this with no network.
"""

import sys
import tempfile

import ray
import tiny_gpt2
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model
from ray.util.queue import Queue


def train(config: dict[str, Queue]) -> None:
    model = tiny_gpt2.build()
    replica, optimizer = prepare_model(model), tiny_gpt2.optimizer(model)
    for batch in prepare_data_loader(torch.utils.data.DataLoader(tiny_gpt2.dataset(), tiny_gpt2.BATCH)):
        optimizer.zero_grad()
        replica(**batch).loss.backward()
        optimizer.step()
    config["summaries"].put(tiny_gpt2.summary(model))


def main(backend: str) -> None:
    ray.init("local", num_cpus=tiny_gpt2.RANKS, include_dashboard=False, object_store_memory=100 << 20)
    summaries = Queue(actor_options={"num_cpus": 0})
    with tempfile.TemporaryDirectory() as folder:
        TorchTrainer(
            train,
            train_loop_config={"summaries": summaries},
            torch_config=TorchConfig(backend=backend),
            scaling_config=ScalingConfig(num_workers=tiny_gpt2.RANKS),
            run_config=RunConfig(storage_path=folder),
        ).fit()
    print(*summaries.get_nowait_batch(tiny_gpt2.RANKS), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
