"""One of two ranks that time Gloo's all-reduce on CUDA tensors. Its arguments are bytes and a store."""

import os
import statistics
import sys
import time

try:
    import torch
    import torch.distributed as dist
except ImportError:
    sys.exit(f"{sys.executable} has no torch; set PYTHON")
if not torch.cuda.is_available():
    sys.exit("torch finds no CUDA device")

dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(os.environ["RANK"]), world_size=2)
tensor = torch.ones(int(sys.argv[1]) // 4, device="cuda")
calls: list[float] = []
for _ in range(4):
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    calls.append(time.perf_counter() - start)
dist.destroy_process_group()
print(statistics.median(calls[1:]))
