"""The steps of scripts/fsbench that use PyTorch, through ordinary files or through a ring."""

import os
from pathlib import Path
from typing import Any

import redfs
import safetensors.torch
import torch
import torch.utils.data

from steps import MIB, Done, Stopwatch, Task

TENSOR_MIB = 16
WORKERS = 2


def state(task: Task) -> dict[str, Any]:
    return {str(index): torch.frombuffer(bytearray(task.data(index, TENSOR_MIB * MIB)),
                                         dtype=torch.int32)
            for index in range(max(1, task.quota // TENSOR_MIB))}


def checked(task: Task, tensors: dict[str, Any], watch: Stopwatch) -> Done:
    done = watch.done(len(tensors) * TENSOR_MIB)
    for name, tensor in tensors.items():
        if tensor[-16:].numpy().tobytes() != task.data(int(name), TENSOR_MIB * MIB)[-64:]:
            raise RuntimeError(f"wrong data in tensor {name}")
    return done


def save(task: Task, ring: bool = False) -> Done:
    tensors, watch = state(task), Stopwatch()
    if ring:
        with redfs.open(task.path(), "wb") as stream:
            torch.save(tensors, stream)
    else:
        torch.save(tensors, task.path())
        with open(task.path(), "rb") as file:
            os.fsync(file)
    return checked(task, tensors, watch)


def load(task: Task, ring: bool = False) -> Done:
    watch = Stopwatch()
    if not ring:
        return checked(task, torch.load(task.path()), watch)
    with redfs.open(task.path(), "rb") as stream:
        return checked(task, torch.load(stream), watch)


def save_safetensors(task: Task) -> Done:
    tensors = state(task)
    safetensors.torch.save_file(tensors, task.path())
    return Done(len(tensors) * TENSOR_MIB)


def load_safetensors(task: Task, ring: bool = False) -> Done:
    watch = Stopwatch()
    if ring:
        return checked(task, redfs.load_safetensors(task.path()), watch)
    # The library only maps the file. Copying its tensors is what reads them.
    mapped = safetensors.torch.load_file(task.path())
    return checked(task, {name: tensor.clone() for name, tensor in mapped.items()}, watch)


class Files:
    """A dataset that is indexed by whole batches, and gives the bytes that each one had."""

    def __init__(self, task: Task, ring: bool) -> None:
        self.task = task
        self.ring = redfs.Ring(task.home) if ring else None

    def __len__(self) -> int:
        return self.task.quota

    def __getitem__(self, indices: list[int]) -> int:
        paths = [self.task.path(index) for index in indices]
        if self.ring:
            return sum(map(len, self.ring.read_files(paths)))
        return sum(len(Path(path).read_bytes()) for path in paths)


def epoch(task: Task, batch: int, ring: bool = False) -> Done:
    data, files = torch.utils.data, Files(task, ring)
    batches: list[list[int]] = [[]] * WORKERS
    loader = data.DataLoader(files, sampler=batches, batch_size=None, num_workers=WORKERS,
                             persistent_workers=True)
    list(loader)  # An empty epoch starts the workers, off the clock.
    batches[:] = data.BatchSampler(data.RandomSampler(files), batch, drop_last=False)
    task, watch = task.started(), Stopwatch()
    return watch.done(sum(task.until_deadline(loader)) / MIB)
