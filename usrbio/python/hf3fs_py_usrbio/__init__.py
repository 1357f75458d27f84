"""The native Python module of DeepSeek's 3FS, served by RedFS. Failures raise OSError."""

from __future__ import annotations

import datetime
import itertools
import os
import time
import uuid
from typing import Any, Sequence

from redfs import _native

_MAX_PUNCHED_RANGES = 1000
_WAIT_SLICE_SECONDS = 0.1  # Signal handlers run between the slices of a wait.


def _check(error: int) -> None:
    if error > 0:
        raise OSError(error, os.strerror(error))


def extract_mount_point(path: str) -> str | None:
    return os.fsdecode(_native.hf3fs_extract_mount_point(os.fsencode(path))) or None


def register_fd(fd: int, flags: int = 0) -> None:
    _check(_native.hf3fs_reg_fd(fd, flags))


def deregister_fd(fd: int) -> None:
    _native.hf3fs_dereg_fd(fd)


def force_fsync(fd: int) -> int:
    """Returns 0 or -1."""
    try:
        os.fsync(fd)
    except (OSError, ValueError):
        return -1
    return 0


def hardlink(target: str, link_name: str) -> None:
    _check(_native.hf3fs_hardlink(os.fsencode(target), os.fsencode(link_name)))


def punch_hole(filename: str | int | None = None, start: Sequence[int] = (),
               end: Sequence[int] = (), flags: int = 0, *, fd: int | None = None) -> None:
    """Frees the ranges [start[i], end[i]) of a file, given by name or by descriptor."""
    if len(start) != len(end) or len(start) > _MAX_PUNCHED_RANGES:
        raise RuntimeError(f"start and end must be equally long, at most {_MAX_PUNCHED_RANGES}")
    target = fd if filename is None else filename
    if target is None:
        raise TypeError("punch_hole needs a file name or a descriptor")
    with open(target, "r+b", buffering=0, closefd=not isinstance(target, int)) as file:
        _check(_native.hf3fs_punchhole(file.fileno(), start, end))


class iovec(_native.Memory):
    """A range of a registered buffer. It does not stop `base` from being closed."""

    def __init__(self, base: Any, id: str, hf3fs_mount_point: str, block_size: int = 0,
                 numa: int = -1) -> None:
        address, size = _native.locate(base)
        self._become(base, uuid.UUID(id).bytes, address, 0, size)

    def _become(self, base: Any, id: bytes, address: int, start: int, size: int) -> iovec:
        _native.Memory.__init__(self, address + start, size)
        self._base, self._id, self._address = base, id, address
        self._start, self._size = start, size
        self._result = 0
        self._userdata: Any = None
        return self

    def _part(self, start: int, size: int) -> iovec:
        part = iovec.__new__(iovec)
        return part._become(self._base, self._id, self._address, self._start + start, size)

    def __getitem__(self, part: slice) -> iovec:
        start, stop, step = part.indices(self._size)
        if step != 1:
            raise ValueError("an iovec can only be sliced with a step of 1")
        return self._part(start, max(stop - start, 0))

    def slice_by(self, buf: Any) -> iovec:
        """The part of this range that the buffer `buf` covers."""
        address, size = _native.locate(buf)
        start = address - self._address - self._start
        if start < 0 or start + size > self._size:
            raise IndexError("the buffer lies outside the iovec")
        return self._part(start, size)

    @property
    def result(self) -> int:
        """Bytes or -errno, once ioring.wait() has returned this object."""
        return self._result

    @property
    def userdata(self) -> Any:
        return self._userdata

    @property
    def base_off(self) -> int:
        return self._start


class ioring:
    """A ring for reads or for writes. `timeout`, in milliseconds, and `priority` are hints."""

    def __init__(self, hf3fs_mount_point: str, entries: int, for_read: bool = True,
                 io_depth: int = 0, priority: int | None = None, timeout: int | None = None,
                 numa: int = -1, flags: int = 0) -> None:
        self._ior: _native.Ior | None = _native.Ior(
            os.fsencode(hf3fs_mount_point), entries, for_read, io_depth, timeout or 0, numa, flags)
        self._entries = entries
        self._tags = itertools.count()
        self._in_flight: dict[int, tuple[iovec, Any]] = {}
        self._finished: list[tuple[int, int]] = []  # Kept if a signal handler ends a wait.

    @staticmethod
    def size_for_entries(entries: int) -> int:
        return _native.hf3fs_ior_size(entries)

    @property
    def entries(self) -> int:
        return self._entries

    def destroy(self) -> None:
        self._ior = None

    def _open(self) -> _native.Ior:
        if self._ior is None:
            raise ValueError("the ring has been destroyed")
        return self._ior

    def prepare(self, iov: iovec, read: bool, fd: int, off: int, userdata: Any = None) -> ioring:
        tag = next(self._tags)
        self._open().prepare(iov._id, iov._address, iov._start, iov._size, read, fd, off, tag)
        self._in_flight[tag] = (iov, userdata)
        return self

    def submit(self) -> ioring:
        self._open().submit()
        return self

    def wait(self, *, max_results: int = 0, min_results: int = 0,
             timeout: datetime.timedelta | float | None = None) -> list[iovec]:
        """Returns finished requests in the order of preparation: too few if the time runs out."""
        if isinstance(timeout, datetime.timedelta):
            timeout = timeout.total_seconds()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        most = max(max_results, min_results, 1)
        finished = self._finished
        while len(finished) < most:
            left = min(deadline - time.monotonic(), _WAIT_SLICE_SECONDS)
            finished += self._open().wait(most - len(finished), min_results - len(finished),
                                          time.time() + max(left, 0))
            if len(finished) >= min_results or left <= 0:
                break
        finished.sort()
        self._finished = finished[most:]
        return [self._collect(tag, result) for tag, result in finished[:most]]

    def _collect(self, tag: int, result: int) -> iovec:
        iov, userdata = self._in_flight.pop(tag)
        iov._result, iov._userdata = result, userdata
        return iov
