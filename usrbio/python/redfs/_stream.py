"""A file object whose bytes move through a ring."""

from __future__ import annotations

import io
import os
from typing import Any, BinaryIO, cast

from ._ring import Buffer, File, Path, Ring, bytes_of

_BUFFER_BYTES = 1 << 20


class _RawStream(io.RawIOBase):
    """Its position is the descriptor's, so libraries that use fileno() stay in step with it."""

    def __init__(self, file: File, ring: Ring, appending: bool) -> None:
        self.name = file.path
        self._file = file
        self._ring = ring
        self._appending = appending

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return os.lseek(self.fileno(), offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        [count] = self._ring.read([(self._file, self.tell(), buffer)])
        self.seek(count, os.SEEK_CUR)
        return count

    def readall(self) -> bytes:
        rest = memoryview(bytearray(max(self._file.size() - self.tell(), 0)))
        return bytes(rest[:self.readinto(rest)])

    def write(self, buffer: Buffer) -> int:
        view = bytes_of(buffer)
        self._ring.write([(self._file, self.tell(), view)])
        if self._appending:
            self.seek(0, os.SEEK_END)
        else:
            self.seek(len(view), os.SEEK_CUR)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        os.ftruncate(self.fileno(), size)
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
