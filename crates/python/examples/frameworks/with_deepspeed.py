"""DeepSpeed, at a ZeRO stage from 1 to 3: allfold run --ranks 2 -- python with_deepspeed.py allfold 3"""

import sys

import deepspeed
import tiny_gpt2
import torch


def main(backend: str, stage: int) -> None:
    deepspeed.init_distributed(dist_backend=backend)
    model = tiny_gpt2.build()
    config = {
        "train_micro_batch_size_per_gpu": tiny_gpt2.BATCH,
        # The default buckets take gigabytes, and the default threshold would leave so small a model whole.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=tiny_gpt2.optimizer(model), config=config)
    samples = tiny_gpt2.dataset()[engine.global_rank :: tiny_gpt2.RANKS]
    for batch in torch.utils.data.DataLoader(samples, tiny_gpt2.BATCH):
        engine.backward(engine(**batch).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        print(tiny_gpt2.summary(model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
