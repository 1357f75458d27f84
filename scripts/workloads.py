"""The rows of scripts/fsbench."""

import os
from functools import partial
from typing import NamedTuple

import steps
import steps_ring
import steps_torch
from steps import KIB, MIB, Step


class Workload(NamedTuple):
    name: str
    unit: str
    processes: int
    quota: int  # At scale 1, over all processes.
    run: Step
    prepare: Step | None = None  # Not timed; the kernel's caches are dropped after it.
    prepare_seconds: float = 20
    warm: bool = False  # Run once more, untimed, first.
    cold: bool = False  # Run on a second mount, which has not seen the files.
    lasting: bool = False  # Too slow to prepare for each round: done once, everywhere at a time.
    c_ring: Step | None = None
    python_ring: Step | None = None


write, read, create = steps.write_stream, steps.read_stream, steps.create_files
create_empty = partial(create, empty=True)
write_all_open = partial(steps.with_all_open, mode="wb")
stat = partial(steps.each_file, call=os.stat)


def random_reads(name: str, unit: str, block: int) -> Workload:
    unit_bytes = MIB if unit == "MiB/s" else block
    return Workload(
        name, unit, 1, 1024,
        partial(steps.random_io, mode="read", block=block, jobs=16, in_mib=unit == "MiB/s"), write,
        c_ring=partial(steps_ring.bench, load=f"rand-read-{block // KIB}k", unit_bytes=unit_bytes),
        python_ring=partial(steps_ring.random_io, block=block, unit_bytes=unit_bytes))


def with_torch(name: str, quota: int, run: Step, prepare: Step | None = None) -> Workload:
    return Workload(name, "MiB/s", 1, quota, run, prepare, python_ring=partial(run, ring=True))


def epoch(name: str, files: int, size: int, batch: int) -> Workload:
    return with_torch(name, files, partial(steps_torch.epoch, batch=batch),
                      partial(steps.create_large_files, size=size))


WORKLOADS = [
    Workload("checkpoint-write", "MiB/s", 1, 1024, write, python_ring=steps_ring.write_stream,
             c_ring=partial(steps_ring.bench, load="seq-write", unit_bytes=MIB, on_folder=True)),
    Workload("checkpoint-write-4", "MiB/s", 4, 1024, write, python_ring=steps_ring.write_stream),
    Workload("checkpoint-read", "MiB/s", 1, 1024, read, write, python_ring=steps_ring.read_stream,
             c_ring=partial(steps_ring.bench, load="seq-read", unit_bytes=MIB)),
    Workload("checkpoint-read-4", "MiB/s", 4, 1024, read, write,
             python_ring=steps_ring.read_stream),
    Workload("reread", "MiB/s", 1, 1024, read, write, warm=True),
    Workload("mmap-load", "MiB/s", 1, 1024, steps.load_mapped, write),
    random_reads("random-128k", "MiB/s", 128 * KIB),
    random_reads("random-4k", "op/s", 4 * KIB),
    Workload("random-write-4k", "op/s", 1, 256,
             partial(steps.random_io, mode="write", block=4 * KIB, jobs=1), write,
             c_ring=partial(steps_ring.bench, load="rand-write-4k", unit_bytes=4 * KIB,
                            on_folder=True),
             python_ring=partial(steps_ring.random_io, block=4 * KIB, unit_bytes=4 * KIB,
                                 write=True)),
    Workload("log-append", "op/s", 1, 8192, partial(write, size=64 * KIB, sync_each=True)),
    Workload("small-create", "op/s", 8, 10_000, create),
    Workload("small-read", "op/s", 8, 5_000, steps.read_files, create,
             python_ring=steps_ring.read_files),
    Workload("empty-create", "op/s", 8, 50_000, create_empty),
    Workload("stat", "op/s", 8, 20_000, stat, create_empty),
    Workload("list", "op/s", 1, 20_000, steps.list_directory, create_empty),
    Workload("delete", "op/s", 8, 5_000, partial(steps.each_file, call=os.unlink), create),
    Workload("cold-read", "MiB/s", 1, 1024, read, write, cold=True),
    Workload("cold-small-read", "op/s", 8, 5_000, steps.read_files, create, cold=True,
             python_ring=steps_ring.read_files),
    Workload("cold-stat", "op/s", 8, 20_000, stat, create_empty, cold=True),
    Workload("cold-list", "op/s", 1, 20_000, steps.list_directory, create_empty, cold=True),
    *(Workload(f"write-{kib}k-calls", "MiB/s", 1, 512, partial(write, call=kib * KIB))
      for kib in (4, 8)),
    *(Workload(f"read-{kib}k-calls", "MiB/s", 1, 512, partial(read, call=kib * KIB), write)
      for kib in (4, 8)),
    Workload("shards-8k-calls", "MiB/s", 1, 32, partial(steps.read_large_files, call=8 * KIB),
             partial(steps.create_large_files, size=32 * MIB)),
    Workload("untar", "op/s", 1, 10_000, steps.untar),
    Workload("rm-r", "op/s", 1, 10_000, steps.remove_tree, steps.untar),
    with_torch("torch-save", 1024, steps_torch.save),
    with_torch("torch-load", 1024, steps_torch.load, steps_torch.save),
    with_torch("safetensors-load", 1024, steps_torch.load_safetensors,
               steps_torch.save_safetensors),
    epoch("epoch-110k", 8000, 110_000, batch=32),
    epoch("epoch-3m", 400, 3_000_000, batch=4),
    epoch("epoch-150m", 16, 150_000_000, batch=1),
    Workload("open-files-write", "MiB/s", 1, 500, write_all_open),
    Workload("open-files-read", "MiB/s", 1, 500, partial(steps.with_all_open, mode="rb"),
             write_all_open),
    Workload("million-list", "op/s", 1, 1_000_000, steps.list_directory, create_empty,
             prepare_seconds=900, lasting=True),
]
