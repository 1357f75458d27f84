"""A file object whose bytes move through a ring."""

from __future__ import annotations

import errno
import io
import os
from typing import Any, BinaryIO, cast

from ._ring import Buffer, File, Path, Ring, bytes_of

_BUFFER_BYTES = 1 << 20


class _RawStream(io.RawIOBase):
    """It has no fileno(), since libraries that find one go around the object."""

    def __init__(self, file: File, ring: Ring, appending: bool) -> None:
        self.name = file.path
        self._file = file
        self._ring = ring
        self._appending = appending
        self._position = file.size() if appending else 0

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        [count] = self._ring.read([(self._file, self._position, buffer)])
        self._position += count
        return count

    def readall(self) -> bytes:
        rest = memoryview(bytearray(max(self._file.size() - self._position, 0)))
        return bytes(rest[:self.readinto(rest)])

    def write(self, buffer: Buffer) -> int:
        view = bytes_of(buffer)
        self._ring.write([(self._file, self._position, view)])
        self._position = self._file.size() if self._appending else self._position + len(view)
        return len(view)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence != os.SEEK_SET:
            offset = os.lseek(self._file.fileno(), offset, whence)
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = offset
        return offset

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        os.ftruncate(self._file.fileno(), size)
        return size

    def close(self) -> None:
        super().close()
        self._ring.close()
        self._file.close()


def open(path: Path, mode: str = "rb") -> BinaryIO:
    """Like the built-in open() in a binary mode. What was written is durable once it is closed."""
    if "b" not in mode:
        raise ValueError(f"the mode must be binary, such as 'rb' or 'wb', not {mode!r}")
    file = File(path, mode.replace("b", "", 1))
    try:
        raw = _RawStream(file, Ring(path, entries=32), appending="a" in mode)
    except BaseException:
        file.close()
        raise
    kind: Any = io.BufferedReader
    if file.writable():
        kind = io.BufferedRandom if file.readable() else io.BufferedWriter
    return cast(BinaryIO, kind(raw, _BUFFER_BYTES))
