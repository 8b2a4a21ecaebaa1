"""One of two PyTorch processes that save a sharded state: `distributed_worker.py FOLDER RANK`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import shard_parameter
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh, w = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
    module = torch.nn.Linear(7, 5)
    module.weight = torch.nn.Parameter(w + 4)
    shard_parameter(module, "weight", ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]))
    model = {
        "rows.weight": distribute_tensor(w, mesh, [Shard(0)]),
        "columns": distribute_tensor(w.bfloat16() + 1, mesh, [Shard(1)]),
        "one_row": distribute_tensor(w[:1] + 2, mesh, [Shard(0)]),
        "replicated": distribute_tensor(w + 3, mesh, [Replicate()]),
        "sharded_tensor": module.weight,
        "empty": w[:0].clone(),
    }
    optimizer = {"step": torch.tensor(3), "groups": [{"lr": 0.5, "name": "all"}]}
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "step-3")
    model["summand"] = DTensor.from_local(w, mesh, [Partial()])
    for name, tensor in model.items():
        (folder / name).mkdir(exist_ok=True)
        torch.save({"w": tensor}, folder / name / f"{'ab'[rank]}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
