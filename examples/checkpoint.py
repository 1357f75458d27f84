"""Saves a model through a ring, and loads it again.

    python3 checkpoint.py /mnt/redfs/model.pt
"""

import os
import sys
from typing import Any

import redfs
import torch


def make_model() -> Any:
    return torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(),
                               torch.nn.Linear(4096, 10))


def save(model: Any, path: str) -> None:
    # Closing makes the bytes durable, so a crash leaves the old checkpoint or the new one.
    with redfs.open(path + ".new", "wb") as file:
        torch.save(model.state_dict(), file)
    os.replace(path + ".new", path)


def load(model: Any, path: str) -> None:
    with redfs.open(path, "rb") as file:
        model.load_state_dict(torch.load(file))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trained, restored = make_model(), make_model()
    save(trained, sys.argv[1])
    load(restored, sys.argv[1])
    if not all(map(torch.equal, trained.parameters(), restored.parameters())):
        sys.exit("the restored model differs")
    print(f"saved and restored {os.path.getsize(sys.argv[1])} bytes")


if __name__ == "__main__":
    main()
