"""Failures raise OSError. Paths are bytes. Calls that can block release the GIL."""

from typing import Any, Sequence

READ: int
WRITE: int
SYNC: int
MAX_ENTRIES: int

def register_file(fd: int, /) -> int: ...
def locate(buffer: Any, /) -> tuple[int, int]:
    """The address and the size of a writable buffer."""

class Memory:
    """Offers bytes through the buffer protocol."""
    def __init__(self, address: int, size: int, /) -> None: ...

class Ring:
    def run(self, operation: int, items: Sequence[tuple[int, int, Any]], /) -> list[int]:
        """Takes (file key, offset, buffer) items, and returns bytes or -errno for each."""

class Connection:
    def __init__(self, path: bytes, /) -> None: ...
    def device(self) -> int: ...
    def make_ring(self, entries: int, write_through: bool, /) -> Ring: ...
    def allocate(self, size: int, /) -> Any:
        """A Memory that the daemon shares."""
    def share(self, id: bytes, fd: int, path: bytes, block_size: int, /) -> None:
        """Registers a file in /dev/shm for as long as the connection lives."""

# These return what their C namesakes do.
def hf3fs_reg_fd(fd: int, flags: int, /) -> int: ...
def hf3fs_dereg_fd(fd: int, /) -> None: ...
def hf3fs_ior_size(entries: int, /) -> int: ...
def hf3fs_hardlink(target: bytes, link_name: bytes, /) -> int: ...
def hf3fs_punchhole(fd: int, start: Sequence[int], end: Sequence[int], /) -> int: ...
def hf3fs_extract_mount_point(path: bytes, /) -> bytes:
    """Empty if there is none."""

class Ior:
    def __init__(self, mount_point: bytes, entries: int, for_read: bool, io_depth: int,
                 timeout: int, numa: int, flags: int, /) -> None: ...
    def prepare(self, id: bytes, base: int, start: int, size: int, read: bool, fd: int,
                offset: int, tag: int, /) -> None: ...
    def submit(self) -> None: ...
    def wait(self, most: int, least: int, deadline: float, /) -> list[tuple[int, int]]:
        """Returns (tag, result) pairs. `deadline` is on the clock of time.time()."""
