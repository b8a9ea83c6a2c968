"""Arrays from `allocate`."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch

import allfold
from ranks import on_threads, processes


def test_numpy_and_torch_views_are_reduced_where_they_lie(tmp_path: Path) -> None:
    script = """
        import numpy as np, torch
        world = join()
        shared = world.allocate(1 << 20, "float32")
        values, tensor = np.asarray(shared), torch.from_dlpack(shared)
        for buffer in [shared, values, tensor, tensor[1000:]]:
            values[:] = rank + 1
            route = world.all_reduce(buffer).route
            print(route, values[0], tensor[-1].item(), end="; ")
        print(world.all_reduce(values if rank else np.ones(1 << 20, np.float32), "max").route, end="; ")
        values[:] = 3
        works = [world.non_blocking.all_reduce(values), world.non_blocking.broadcast(values, 1)]
        print(*[work.wait().route for work in works], values[0], end="; ")
        print(world.all_reduce(values.copy()).route)
    """
    with processes(2, tmp_path, script) as ranks:
        for number, rank in enumerate(ranks):
            assert (
                rank.finish()
                == "shared 3.0 3.0; " * 3 + f"shared {number + 1}.0 3.0; shared; shared shared 6.0; link"
            )


@pytest.mark.parametrize("dtype", ["float16", " Float16", np.float16, np.dtype("f2"), torch.float16])
def test_a_view_is_zeros_and_outlives_its_array_and_its_communicator(dtype: object) -> None:
    (values,) = on_threads(1, lambda world: np.asarray(world.allocate(5, dtype)))
    gc.collect()
    values[4] = 2
    assert values.dtype == np.float16 and values.tolist() == [0, 0, 0, 0, 2]


def test_what_cannot_be_allocated_is_named() -> None:
    (world,) = allfold.Communicator.local(1)
    assert np.asarray(world.allocate(0, "int64")).shape == (0,)
    for count, dtype, cause in [
        (-1, "int8", "cannot have -1 elements"),
        (1, "float", 'unknown dtype "float"'),
        (1 << 55, "int8", "less memory than that"),
    ]:
        with pytest.raises(allfold.Error, match=cause):
            world.allocate(count, dtype)
