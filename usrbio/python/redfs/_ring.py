"""Rings, registered files and batches."""

from __future__ import annotations

import contextlib
import errno
import io
import operator
import os
import sys
import threading
from typing import Any, Iterable, Iterator, Sequence, Tuple, Union

from . import _native

Path = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
# A contiguous torch tensor on the CPU, or anything contiguous with the buffer protocol.
Buffer = Any
Range = Tuple[Union["File", Path], int, Buffer]

# How many files a batch opens at a time, well under the usual limit of 1,024 descriptors.
_OPEN_FILES = 128


class NotRedFSError(OSError):
    """The path is not on a RedFS mount."""


@contextlib.contextmanager
def _errors_about(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotRedFSError if error.errno == errno.ENOTTY else OSError
        raise kind(error.errno, error.strerror, os.fspath(path)) from None


def _connect(path: Path) -> _native.Connection:
    """Prefers a file's directory, since an open file would outlive its deletion."""
    name = os.fsencode(os.path.realpath(path))
    if os.path.isfile(name):
        with contextlib.suppress(OSError):
            connection = _native.Connection(os.path.dirname(name))
            if connection.device() == os.stat(name).st_dev:
                return connection
    with _errors_about(path):
        return _native.Connection(name)


def is_redfs(path: Path) -> bool:
    """Whether `path`, which must exist, is on a RedFS mount."""
    try:
        _connect(path)
    except NotRedFSError:
        return False
    return True


class _TensorMemory(_native.Memory):
    """Gives a tensor of any type the buffer protocol."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.data_ptr(), tensor.numel() * tensor.element_size())
        self._tensor = tensor


def _as_buffer(value: Buffer) -> Buffer:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.device.type != "cpu" or not value.is_contiguous():
        raise ValueError("a tensor must be contiguous and on the CPU")
    if value.is_conj() or value.is_neg():
        raise ValueError("a tensor must not be a lazily conjugated or negated view")
    return _TensorMemory(value)


def bytes_of(value: Buffer) -> memoryview:
    view = memoryview(_as_buffer(value))
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class File:
    """An open file that any ring on its mount can use. `mode` is r, w, x or a, and perhaps +.

    It stays usable after a fork, and one that is open only for reading can be pickled.
    """

    def __init__(self, path: Path, mode: str = "r") -> None:
        self.path = os.fspath(path)
        if not mode.startswith("r"):
            # Nothing may be created or truncated on another file system.
            real = os.path.realpath(path)
            with _errors_about(path):
                _connect(real if os.path.exists(real) else os.path.dirname(real))
        self._raw = io.FileIO(self.path, mode)
        try:
            with _errors_about(path):
                self._key = _native.register_file(self._raw.fileno())
            self._device = os.fstat(self._raw.fileno()).st_dev
        except BaseException:
            self._raw.close()
            raise

    def fileno(self) -> int:
        return self._raw.fileno()

    def readable(self) -> bool:
        return self._raw.readable()

    def writable(self) -> bool:
        return self._raw.writable()

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def close(self) -> None:
        """Makes what has been written durable, or raises."""
        self._raw.close()

    def __enter__(self) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.writable():
            raise TypeError("a file that is open for writing cannot be pickled")
        return File, (self.path,)


class Ring:
    """Runs batches on the mount that holds `path`, with up to `entries` requests in flight.

    Calls release the GIL and return when the whole batch has ended; if part of it failed, they then
    raise. Threads take turns on a ring, so give each its own. After a fork, or unpickling, a ring
    connects again by itself. With `write_through`, writes are durable when they return.
    """

    def __init__(self, path: Path, entries: int = 256, *, write_through: bool = False) -> None:
        if not 1 <= entries <= _native.MAX_ENTRIES:
            raise ValueError(f"entries must be from 1 to {_native.MAX_ENTRIES}, not {entries}")
        self._settings = (os.path.abspath(path), entries, write_through)
        self._connect()

    def _connect(self) -> None:
        connection = _connect(self._settings[0])
        self._ring: _native.Ring | None = connection.make_ring(*self._settings[1:])
        self._connection: _native.Connection | None = connection
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def _connected(self) -> _native.Connection:
        if self._connection is not None and self._pid != os.getpid():
            self._connect()
        if self._connection is None:
            raise ValueError("the ring is closed")
        return self._connection

    def __getstate__(self) -> tuple[Path, int, bool]:
        return self._settings

    def __setstate__(self, settings: Any) -> None:
        self._settings = settings
        self._connect()

    def close(self) -> None:
        self._ring = self._connection = None

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def allocate(self, size: int) -> memoryview:
        """Zeroed memory that the daemon shares, so that IO to any part of it copies nothing.

        Wrap it with numpy.frombuffer or torch.frombuffer; it lives as long as any view of it.
        Forked children share it too, so each worker should allocate its own.
        """
        if size <= 0:
            raise ValueError(f"size must be positive, not {size}")
        return memoryview(self._connected().allocate(size))

    def read(self, ranges: Iterable[Range]) -> list[int]:
        """Fills the buffer of each (file or path, offset, buffer), and returns the byte counts.

        A count is short only at the end of the file.
        """
        return self._run(_native.READ, ranges, "r")

    def write(self, ranges: Iterable[Range]) -> None:
        """Writes the buffer of each (file or path, offset, buffer). Paths must exist."""
        self._run(_native.WRITE, ranges, "r+")

    def sync(self, *files: File) -> None:
        """fsync of all the files, side by side."""
        self._run_open(_native.SYNC, [(file, 0, b"") for file in files])

    def read_files(self, paths: Iterable[Path],
                   into: Sequence[Buffer] | None = None) -> list[memoryview]:
        """Returns the whole contents of each file: in new memory, or at the start of `into[i]`."""
        names = _list_of(paths)
        if into is not None and len(into) != len(names):
            raise ValueError(f"there are {len(names)} files but {len(into)} buffers")
        contents: list[memoryview] = []
        for first in range(0, len(names), _OPEN_FILES):
            with contextlib.ExitStack() as stack:
                some = names[first:first + _OPEN_FILES]
                files = [stack.enter_context(File(name)) for name in some]
                views = [_room_for(file, None if into is None else into[index])
                         for index, file in enumerate(files, first)]
                counts = self._run_open(_native.READ, list(zip(files, [0] * len(files), views)))
            contents += [view[:count] for view, count in zip(views, counts)]
        return contents

    def _run(self, operation: int, ranges: Iterable[Range], mode: str) -> list[int]:
        results: list[int] = []
        batch: list[tuple[File, int, Buffer]] = []
        opened: dict[Path, File] = {}
        with contextlib.ExitStack() as stack:
            for file, offset, buffer in ranges:
                if not isinstance(file, File):
                    if file not in opened and len(opened) == _OPEN_FILES:
                        results += self._run_open(operation, batch)
                        batch, opened = [], {}
                        stack.close()
                    if file not in opened:
                        opened[file] = stack.enter_context(File(file, mode))
                    file = opened[file]
                batch.append((file, offset, buffer))
            results += self._run_open(operation, batch)
        return results

    def _run_open(self, operation: int, batch: list[tuple[File, int, Buffer]]) -> list[int]:
        connection = self._connected()
        for file in {file for file, _, _ in batch}:
            file.fileno()  # Raises if it is closed.
            if file._device != connection.device():
                raise OSError(errno.EXDEV, "Not on this ring's mount", file.path)
        items = [(file._key, operator.index(offset), _as_buffer(buffer))
                 for file, offset, buffer in batch]
        if not all(0 <= offset < 1 << 63 for _, offset, _ in items):
            raise ValueError("an offset must be from 0 to 2**63 - 1")
        with self._lock:
            # A batch that raises leaves requests behind, so its ring is not kept.
            ring, self._ring = self._ring or connection.make_ring(*self._settings[1:]), None
            results = ring.run(operation, items)
            if self._connection is not None:
                self._ring = ring
        if min(results, default=0) < 0:
            failed = next(index for index, result in enumerate(results) if result < 0)
            raise OSError(-results[failed], os.strerror(-results[failed]), batch[failed][0].path)
        return results


def _list_of(paths: Iterable[Path]) -> list[Path]:
    if isinstance(paths, (str, bytes)):
        raise TypeError("expected a list of paths, not one path")
    return list(paths)


def _room_for(file: File, buffer: Buffer | None) -> memoryview:
    size = file.size()
    view = memoryview(bytearray(size)) if buffer is None else bytes_of(buffer)
    if len(view) < size:
        raise ValueError(f"{file.path!r} has {size} bytes, but its buffer holds {len(view)}")
    return view[:size]


def read_ranges(ranges: Iterable[Range]) -> list[int]:
    """Ring.read with a ring of its own. To read many batches, keep a Ring."""
    batch = list(ranges)
    if not batch:
        return []
    first = batch[0][0]
    with Ring(first.path if isinstance(first, File) else first) as ring:
        return ring.read(batch)


def read_files(paths: Iterable[Path], into: Sequence[Buffer] | None = None) -> list[memoryview]:
    """Ring.read_files with a ring of its own. To read many batches, keep a Ring."""
    names = _list_of(paths)
    if not names:
        return []
    with Ring(names[0]) as ring:
        return ring.read_files(names, into)
