"""One epoch over a folder of files, with each batch read through a ring.

    python3 dataset.py /mnt/redfs/images
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import redfs
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler


class FileBatches:
    """A dataset that is indexed by whole batches, so that their reads run side by side."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.iterdir())
        self.ring = redfs.Ring(folder)  # Each worker gets its own, forked or spawned.

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: list[int]) -> Any:
        contents = self.ring.read_files(self.paths[index] for index in indices)
        # A real dataset would decode each sample here.
        return torch.stack([torch.frombuffer(data, dtype=torch.uint8).sum() for data in contents])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start-method", choices=["fork", "spawn"])
    arguments = parser.parse_args()

    dataset = FileBatches(arguments.folder)
    batches = BatchSampler(RandomSampler(dataset), batch_size=32, drop_last=False)
    loader = DataLoader(dataset, sampler=batches, batch_size=None, num_workers=arguments.workers,
                        multiprocessing_context=arguments.start_method)
    sums = torch.cat(list(loader))
    print(f"{len(sums)} files, whose bytes add up to {sums.sum().item()}")


if __name__ == "__main__":
    main()
