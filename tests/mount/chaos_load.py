"""The checked writers and readers of a chaos run. Each is a process of its own.

No call may fail, unless its own mount was killed under it. No read may ever return a wrong byte.
"""

import contextlib
import functools
import mmap
import os
import random
import time
from dataclasses import dataclass

from helpers import KIB, MIB, data, read_to_end, same

SLOTS = 12  # Published files. Those of the first third are never replaced.


def shared_numbers(count):
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class Board:
    """What the processes of a run tell each other."""

    def __init__(self, mounts, workers):
        self.paths = [mount.path for mount in mounts]
        self.lives = shared_numbers(len(mounts))  # Odd from before a kill until it is back.
        self.steps = shared_numbers(workers)
        self.published = shared_numbers(SLOTS)  # serial << 32 | acknowledged length, or 0.
        self.stopping = shared_numbers(1)


class Fuse:
    def __init__(self, path, flags):
        self.fd = os.open(path, flags, 0o644)

    def read(self, offset, size):
        return os.pread(self.fd, size, offset)

    def write(self, offset, payload):
        while payload:  # A dying mount can cut a call short.
            count = os.pwrite(self.fd, payload, offset)
            offset, payload = offset + count, payload[count:]

    def sync(self):
        os.fsync(self.fd)

    def close(self):
        os.close(self.fd)


class Ringed:
    """The same calls through a ring, on memory that the daemon shares."""

    def __init__(self, path, flags):
        import redfs
        self.ring = redfs.Ring(path.parent, 8)
        self.file = redfs.File(path, "r" if flags & os.O_ACCMODE == os.O_RDONLY else "r+")
        self.fd = self.file.fileno()

    def read(self, offset, size):
        memory = self.ring.allocate(max(size, 1))[:size]
        (count,) = self.ring.read([(self.file, offset, memory)])
        return bytes(memory[:count])

    def write(self, offset, payload):
        memory = self.ring.allocate(len(payload))
        memory[:] = payload
        self.ring.write([(self.file, offset, memory)])
        memory[:] = bytes(len(payload))  # It is the program's again.

    def sync(self):
        self.ring.sync(self.file)

    def close(self):
        self.ring.close()
        self.file.close()


class Worker:
    def __init__(self, board, number, seed, pace):
        self.board = board
        self.number = number
        self.random = random.Random(f"{seed}/{number}")
        self.pace = pace
        self.lives = {}  # Of the mounts that the present round uses.
        self.checked_bytes = 0

    def run(self):
        """Returns the files that must exist, and how many bytes were read and checked."""
        while not self.board.stopping[0]:
            self.attempt(self.round)
        return self.expected(), self.checked_bytes

    def attempt(self, action):
        """Runs the action, and if a mount dies under it, finds out what is left."""
        while True:
            self.lives = {}
            try:
                return action()
            except OSError:
                if all(self.board.lives[mount] == life for mount, life in self.lives.items()):
                    raise
            action = self.recover

    def any_mount(self):
        while True:
            mount = self.random.randrange(len(self.board.paths))
            life = self.board.lives[mount]
            if life % 2 == 0:
                self.lives.setdefault(mount, life)
                return self.board.paths[mount]
            time.sleep(0.05)

    def step(self):
        self.board.steps[self.number] += 1
        time.sleep(self.random.expovariate(self.pace))

    def open(self, path, flags=os.O_RDONLY):
        kind, extra = self.random.choice([(Fuse, 0), (Fuse, os.O_DIRECT), (Ringed, 0)])
        return contextlib.closing(kind(path, flags | extra))

    def size(self):
        return self.random.randint(1, self.random.choice([300, 9 * KIB, 100 * KIB, 600 * KIB]))

    def check(self, file, contents, what, may_grow=False):
        """Reads all of the file, or some of it."""
        offset, size = 0, len(contents) + 1
        if self.random.random() < 0.7:
            offset, size = self.random.randint(0, len(contents)), self.size()
        if may_grow:
            size = min(size, len(contents) - offset)
        got = file.read(offset, size)
        if len(got) < size:
            got += file.read(offset + len(got), size - len(got))  # A dying mount can cut it short.
        same(got, contents[offset:offset + size], f"{what} from {offset}, by {type(file).__name__}")
        self.checked_bytes += len(got)

    def recover(self):
        pass

    def expected(self):
        return {}


def overwritten(contents, offset, payload):
    if not payload:
        return contents
    return contents[:offset].ljust(offset, b"\0") + payload + contents[offset + len(payload):]


@dataclass
class State:
    """A folder's files, and the write that came next, of which any prefix may have been stored."""

    files: dict
    write: tuple = None

    def explains(self, found):
        if self.write is None:
            return found == self.files
        name, offset, payload = self.write
        stored = os.path.commonprefix([found.get(name, b"")[offset:], payload])
        return found in (self.files,
                         self.files | {name: overwritten(self.files[name], offset, stored)})


class Editor(Worker):
    """Changes the files of its own folder in every way, and holds them against a model."""

    NAMES = "abcde"
    MAX_BYTES = 2 * MIB
    WEIGHTS = {"append": 5, "overwrite": 4, "sync": 4, "truncate": 1, "rename": 1, "read": 2}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.folder = f"editor{self.number}"
        self.history = [State({})]  # From the last acknowledged state on.

    @property
    def files(self):
        return self.history[-1].files

    @contextlib.contextmanager
    def acknowledged(self, files):
        """For a call that leads to `files`, and makes them durable."""
        self.history.append(State(files))
        yield
        self.history = self.history[-1:]

    def round(self):
        folder = self.any_mount() / self.folder
        name = self.random.choice(self.NAMES)
        if name not in self.files:
            with self.acknowledged(self.files | {name: b""}):
                os.close(os.open(folder / name, os.O_CREAT | os.O_EXCL, 0o644))
        elif self.random.random() < 0.15:
            with self.acknowledged({key: self.files[key] for key in self.files if key != name}):
                os.unlink(folder / name)
            return
        with self.open(folder / name, os.O_RDWR) as file:
            for _ in range(self.random.randint(1, 12)):
                name = self.edit(folder, name, file)
                self.step()
        self.history = self.history[-1:]
        name = self.random.choice(sorted(self.files))
        with self.open(self.any_mount() / self.folder / name) as file:
            self.check(file, self.files[name], f"{self.folder}/{name}")

    def edit(self, folder, name, file):
        """Makes one call, and returns the file's name after it."""
        contents = self.files[name]
        (action,) = self.random.choices(list(self.WEIGHTS), self.WEIGHTS.values())
        if action == "truncate" or len(contents) > self.MAX_BYTES:
            size = self.random.randint(0, min(len(contents) + 10 * KIB, self.MAX_BYTES))
            with self.acknowledged(self.files | {name: contents[:size].ljust(size, b"\0")}):
                os.ftruncate(file.fd, size)
                file.sync()
        elif action == "sync":
            with self.acknowledged(self.files):
                file.sync()
        elif action == "rename":
            target = self.random.choice(self.NAMES.replace(name, ""))
            others = {key: self.files[key] for key in self.files if key != name}
            with self.acknowledged(others | {target: contents}):
                os.rename(folder / name, folder / target)
            return target
        elif action == "read":
            self.check(file, contents, f"{self.folder}/{name}, which is open")
        else:
            offset = len(contents)
            if action == "overwrite":
                offset = self.random.randint(0, offset + 10 * KIB)
            payload = self.random.randbytes(self.size())
            self.history[-1].write = name, offset, payload
            self.history.append(State(self.files | {name: overwritten(contents, offset, payload)}))
            file.write(offset, payload)
        return name

    def recover(self):
        # A change makes the server settle with the dead mount, whose last calls may be under way.
        folder = self.any_mount() / self.folder
        os.utime(folder)
        found = {}
        for path in folder.iterdir():
            with contextlib.closing(Fuse(path, os.O_RDWR)) as file:
                os.utime(file.fd)
                found[path.name] = read_to_end(file.fd)
        assert any(state.explains(found) for state in self.history), (
            f"{self.folder} holds {sizes(found)}, which is none of "
            f"{[sizes(state.files) for state in self.history]}, or has other bytes")
        self.history = [State(found)]

    def expected(self):
        return {f"{self.folder}/{name}": contents for name, contents in self.files.items()}


def sizes(files):
    return {name: len(contents) for name, contents in sorted(files.items())}


@functools.lru_cache(2 * SLOTS)
def published_contents(serial):
    chance = random.Random(serial)
    return data(chance.randint(1, chance.choice([4 * KIB, 300 * KIB, MIB, 6 * MIB])), serial)


class Publisher(Worker):
    """Appends to files that others are reading, and says how much of each is acknowledged."""

    folder = "published"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.serial = 0

    def round(self):
        folder = self.any_mount() / self.folder
        self.serial += 1
        slot = self.serial - 1 if self.serial <= SLOTS else self.random.randrange(SLOTS // 3, SLOTS)
        old, self.board.published[slot] = self.board.published[slot] >> 32, 0
        if old:
            os.unlink(folder / str(old))
        contents = published_contents(self.serial)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        with contextlib.closing(Fuse(folder / str(self.serial), flags)) as file:
            length = 0
            while length < len(contents):
                piece = contents[length:length + self.random.choice([self.size(), 2 * MIB])]
                file.write(length, piece)
                length += len(piece)
                if self.random.random() < 0.4:
                    file.sync()
                    self.board.published[slot] = self.serial << 32 | length
                self.step()
        self.board.published[slot] = self.serial << 32 | length

    def recover(self):
        folder = self.any_mount() / self.folder
        os.utime(folder)
        lengths = {str(entry >> 32): entry & 0xffffffff for entry in self.board.published if entry}
        for path in folder.iterdir():
            if path.name not in lengths:
                path.unlink()
        if (length := lengths.get(str(self.serial))) is not None:
            path = folder / str(self.serial)
            assert path.stat().st_size >= length, f"{path} has lost acknowledged bytes"
            os.truncate(path, length)

    def expected(self):
        return {f"{self.folder}/{entry >> 32}": published_contents(entry >> 32)[:entry & 0xffffffff]
                for entry in self.board.published if entry}


class Reader(Worker):
    """Reads published files, also while they grow and while they are deleted."""

    def round(self):
        self.step()
        slot = self.random.randrange(SLOTS)
        serial, length = divmod(self.board.published[slot], 1 << 32)
        if not serial:
            return
        path = self.any_mount() / Publisher.folder / str(serial)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(self.open(path))
            except FileNotFoundError:
                if self.board.published[slot] >> 32 == serial:
                    raise
                return
            for _ in range(self.random.randint(1, 3)):
                self.check(file, published_contents(serial)[:length], path, may_grow=True)
                self.step()
