"""Random operations on files, through two mounts, against a model."""

import collections
import mmap
import os

from helpers import KIB, MIB, fallocate, opened, read_to_end, same
from scenario import holds, scenario, write


class ModelledFile:
    """One file and its expected contents; each op_ method acts on both and compares.

    One descriptor is in use at a time, and the other mount looks only after a
    close or an fsync, so nothing here asks for more than close-to-open.
    """

    BOUNDARIES = (4 * KIB, 64 * KIB, 256 * KIB, 4 * MIB)
    KEEP_SIZE, PUNCH_HOLE = 1, 2

    def __init__(self, t, name):
        self.t, self.name, self.rng = t, name, t.random(name)
        self.model, self.side = bytearray(), 0
        self.fd = os.open(self.path(), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)

    def path(self, other=False):
        return self.t.mount(self.side + other) / self.name

    def near_boundary(self, weights, multiples):
        (unit,) = self.rng.choices(self.BOUNDARIES, weights)
        jitter = self.rng.choice([0, 0, -1, 1, self.rng.randint(-600, 600)])
        return max(0, unit * self.rng.choice(multiples) + jitter)

    def offset(self):
        if self.rng.random() < 0.2:
            return max(0, min(len(self.model), 9 * MIB) + self.rng.randint(-5000, 5000))
        return self.near_boundary((1, 1, 1, 1), (0, 1, 1, 2))

    def length(self):
        return max(1, self.near_boundary((10, 6, 4, 1), (0, 1, 1)))

    def span(self):
        """An (offset, length) that starts at, ends at or straddles a boundary."""
        at, size = self.offset(), self.length()
        return max(0, at - self.rng.choice([0, size, size // 2])), size

    def grow(self, size):
        self.model.extend(bytes(max(0, size - len(self.model))))

    def store(self, at, size):
        self.grow(at)
        self.model[at:at + size] = data = self.rng.randbytes(size)
        return data

    def op_write(self, at, size):
        write(self.fd, self.store(at, size), at)

    def op_append(self, _, size):
        with opened(self.path(), os.O_WRONLY | os.O_APPEND) as fd:
            write(fd, self.store(len(self.model), size))

    def op_truncate(self, at, _):
        os.truncate(self.rng.choice([self.fd, self.path()]), at)
        del self.model[at:]
        self.grow(at)

    def op_allocate(self, at, size):
        fallocate(self.fd, 0, at, size)
        self.grow(at + size)

    def op_reserve(self, at, size):
        fallocate(self.fd, self.KEEP_SIZE, at, size)

    def op_punch(self, at, size):
        fallocate(self.fd, self.KEEP_SIZE | self.PUNCH_HOLE, at, size)
        self.model[at:at + size] = bytes(len(self.model[at:at + size]))

    def op_map_write(self, at, size):
        if at + size > len(self.model):
            self.op_truncate(at + size, 0)
        with mmap.mmap(self.fd, at + size) as view:
            view[at:at + size] = self.store(at, size)
            if self.rng.random() < 0.1:
                view.flush()

    def op_map_read(self, at, size):
        if self.model:
            with mmap.mmap(self.fd, 0, prot=mmap.PROT_READ) as view:
                same(view[at:at + size], self.model[at:at + size], "mapped read")

    def op_read(self, at, size):
        same(os.pread(self.fd, size, at), self.model[at:at + size], "read")

    def op_drop_cache(self, at, size):
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)
        self.op_read(at, size)

    def op_sync_and_compare(self, *_):
        os.fsync(self.fd)
        holds(self.path(other=True), self.model, "whole file on the other mount after fsync")

    def op_reopen(self, *_):
        os.close(self.fd)
        self.side = self.rng.randrange(2)
        self.fd = os.open(self.path(), os.O_RDWR)
        same(read_to_end(self.fd), self.model, "whole file after reopening")


@scenario
def test_random_operations(t):
    """Random writes, holes, truncates and mappings across both mounts match a model exactly."""
    weights = dict(
        write=24, append=8, truncate=8, allocate=3, reserve=2, punch=7, map_write=9,
        map_read=6, read=20, drop_cache=2, sync_and_compare=2, reopen=9,
    )
    for name in ("first", "second", "third"):
        file, recent = ModelledFile(t, name), collections.deque(maxlen=6)
        for step in range(400):
            (op,) = file.rng.choices(list(weights), list(weights.values()))
            at, size = file.span()
            recent.append(f"{'AB'[file.side]}:{op}({at},{size})")
            try:
                getattr(file, f"op_{op}")(at, size)
                same(os.fstat(file.fd).st_size, len(file.model), "size")
            except (AssertionError, OSError) as error:
                raise AssertionError(f"{name} file, step {step}, after {list(recent)}") from error
        os.close(file.fd)
        for root in (t.a, t.b):
            holds(root / name, file.model, f"{name} file at the end")
