"""Rings over multiprocessing's shared memory, as SGLang and vLLM use them."""

from __future__ import annotations

import contextlib
import os
import uuid
# Callers count on this module to load the submodule for them.
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Callable

import hf3fs_py_usrbio as native
import redfs
from hf3fs_py_usrbio import (deregister_fd, extract_mount_point, force_fsync, hardlink,
                             punch_hole, register_fd)
from redfs import _native

__all__ = ["IorPriority", "deregister_fd", "extract_mount_point", "force_fsync", "hardlink",
           "ioring", "iovec", "make_ioring", "make_iovec", "punch_hole", "read_file", "register_fd"]


class IorPriority:
    HIGH = -1
    NORMAL = 0
    LOW = 1


class iovec:
    """A registered buffer, which is unregistered when this object is collected."""

    def __init__(self, iov: native.iovec, link: str) -> None:
        self.iov = iov
        self.link = link
        self._pid = os.getpid()
        self._connection: _native.Connection | None = None  # If set, it holds the registration.

    def __del__(self) -> None:
        if self._connection is None and self._pid == os.getpid():
            with contextlib.suppress(OSError):
                os.unlink(self.link)

    def __getitem__(self, part: slice) -> native.iovec:
        return self.iov[part]

    def __setitem__(self, part: slice, value: Any) -> None:
        target: Any = self.iov[part]
        memoryview(target)[:] = value


class ioring:
    def __init__(self, ior: native.ioring) -> None:
        self.ior = ior

    @staticmethod
    def size_for_entries(entries: int) -> int:
        return native.ioring.size_for_entries(entries)

    def prepare(self, iov: iovec | native.iovec, *args: Any, **kwargs: Any) -> native.ioring:
        return self.ior.prepare(iov.iov if isinstance(iov, iovec) else iov, *args, **kwargs)

    def submit(self) -> native.ioring:
        return self.ior.submit()

    def wait(self, **kwargs: Any) -> list[native.iovec]:
        return self.ior.wait(**kwargs)


def make_iovec(shm: SharedMemory, hf3fs_mount_point: str, block_size: int = 0,
               numa: int = -1) -> iovec:
    """Registers `shm`, which may be unlinked as soon as this returns."""
    id = uuid.uuid4()
    connection = _native.Connection(os.fsencode(hf3fs_mount_point))
    path = f"/dev/shm/{shm.name.lstrip('/')}"
    with open(path, "r+b", buffering=0) as file:
        connection.share(id.bytes, file.fileno(), os.fsencode(path), block_size)
    name = f"{id}.b{block_size}" if block_size else str(id)
    made = iovec(native.iovec(shm.buf, str(id), hf3fs_mount_point, block_size, numa),
                 os.path.join(hf3fs_mount_point, "3fs-virt", "iovs", name))
    made._connection = connection
    return made


def make_ioring(hf3fs_mount_point: str, entries: int, for_read: bool = True, io_depth: int = 0,
                priority: int | None = None, timeout: int | None = None, numa: int = -1,
                flags: int = 0) -> ioring:
    return ioring(native.ioring(hf3fs_mount_point, entries, for_read, io_depth, priority, timeout,
                                numa, flags))


def read_file(fn: str, hf3fs_mount_point: str | None = None, block_size: int = 1 << 30,
              off: int = 0, priority: int | None = None,
              cb: Callable[[memoryview, int], Any] | None = None) -> bytes | None:
    """Returns the file from `off` on, or passes it to `cb(view, offset)` block by block.

    An int from `cb` is the next offset, and any other true result stops the reading.
    """
    blocks = []
    with redfs.File(fn) as file, redfs.Ring(hf3fs_mount_point or fn, entries=1) as ring:
        block = ring.allocate(min(block_size, max(file.size(), 1)))
        while count := ring.read([(file, off, block)])[0]:
            answer = None
            if cb is None:
                blocks.append(bytes(block[:count]))
            else:
                answer = cb(block[:count], off)
            if type(answer) is int:
                off = answer
            elif answer:
                break
            else:
                off += count
    return None if cb else b"".join(blocks)
