"""The jobs of test_real_programs.py: python pytorch_jobs.py JOB HERE THERE

HERE and THERE are one directory through two mounts. Every save replaces the one before it, often
at the same size, so a stale cache gives wrong tensors.
"""

import datetime
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

ROWS = [1000, 1000, 1000, 20_000, 20_000, 4, 4]  # Of each step's largest tensor; 4 KB each.


def model(step):
    torch.manual_seed(step)
    return {
        "embedding": torch.randn(ROWS[step], 1000),
        "weight": torch.randn(300, 77).to(torch.bfloat16),
        "mask": torch.rand(1001) < 0.5,
        "steps": torch.full([8], step),
    }


def check(loaded, step):
    torch.testing.assert_close(dict(loaded), model(step), rtol=0, atol=0)


def turns(here, there, name):
    """Yields (step, path to save to, path to load from). The mounts swap every other step."""
    for step in range(len(ROWS)):
        yield step, here / name, there / name
        if step % 2:
            here, there = there, here


def torch_save(here, there):
    for step, saved, seen in turns(here, there, "model.pt"):
        torch.save(model(step), saved)
        check(torch.load(seen, mmap=True), step)
        check(torch.load(seen), step)


def safetensors_library(here, there):
    for step, saved, seen in turns(here, there, "model.safetensors"):
        safetensors.torch.save_file(model(step), saved)
        check(safetensors.torch.load_file(seen), step)
        with safetensors.safe_open(seen, "pt") as file:
            assert torch.equal(file.get_slice("embedding")[-3:], model(step)["embedding"][-3:])


def redfs_package(here, there):
    import redfs

    for step, saved, seen in turns(here, there, "model"):
        safetensors.torch.save_file(model(step), saved, metadata={"step": str(step)})
        check(redfs.load_safetensors(seen), step)
        assert redfs.load_safetensors(seen, "numpy", ["steps"])["steps"].tolist() == [step] * 8
        with redfs.open(saved, "wb") as file:
            torch.save(model(step), file)
        with redfs.open(seen) as file:
            check(torch.load(file), step)


def distributed_checkpoint(here, there):
    """One rank. The ranks meet through a file too, and load what other ranks saved."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=(here / "rendezvous").as_uri(), rank=rank,
                            world_size=ranks, timeout=datetime.timedelta(minutes=3))
    mesh = init_device_mesh("cpu", (ranks,))

    def sharded(tensors, dimension):
        return {name: distribute_tensor(tensor, mesh, [Shard(dimension)]) if tensor.dim() == 2
                else tensor for name, tensor in tensors.items()}

    for step in range(len(ROWS)):
        name = f"checkpoint-{step // 2}"
        dcp.save(sharded(model(step), 0), checkpoint_id=here / name)
        state = sharded({key: torch.zeros_like(value) for key, value in model(step).items()}, 1)
        dcp.load(state, checkpoint_id=there / name)
        check({key: value.full_tensor() if value.dim() == 2 else value
               for key, value in state.items()}, step)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
