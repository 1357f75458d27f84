"""Real clusters and mounts, made with the redfs program in $REDFS_BUILD (default: build/)."""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("REDFS_BUILD", "build")
REDFS = BUILD / "redfs"
SANITIZER_REPORT = re.compile(r"runtime error:|(ERROR|WARNING): \w+Sanitizer")


def run(*command, check=True, **options):
    """Runs a command and captures its text. With `check`, a failure fails the test."""
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True,
                            errors="replace", **options)
    report = f"{result.args} exited with {result.returncode}\n{result.stdout}{result.stderr}"
    assert not SANITIZER_REPORT.search(result.stderr), report
    assert not check or result.returncode == 0, report
    return result


def redfs(*arguments, **options):
    return run(REDFS, *arguments, **options)


def redfs_json(*arguments):
    return json.loads(redfs(*arguments, "--json").stdout)


def wait_until(condition, what="the condition", seconds=60):
    """Returns the first true value of `condition()`, or fails the test."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def lock_holder(path):
    """The process that holds a lock on the file, if any. A bare pid could be a stranger's."""
    layout = "hhqqi4x"  # struct flock
    question = struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0)
    try:
        with open(path, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, question)
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind, _, _, _, pid = struct.unpack(layout, answer)
    return pid if kind != fcntl.F_UNLCK and pid > 0 else None


def await_exit(pid, send=None, seconds=60):
    """Waits for a process that need not be our child, after sending it a signal if one is given."""
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb") as process:
        if send:
            signal.pidfd_send_signal(process.fileno(), send)
        assert select.select([process], [], [], seconds)[0], f"process {pid} did not exit"


def mounts_under(directory):
    """Maps each RedFS mount point at or below `directory` to its FUSE connection's number."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        path = Path(os.fsdecode(point))
        if b"fuse.redfuse" in fields and path.is_relative_to(directory):
            found[path] = int(fields[2].split(b":")[1])
    return found


def abort_mounts(directory):
    """Fails every call that waits on a mount below `directory`, and detaches those mounts."""
    for path, connection in mounts_under(directory).items():
        with contextlib.suppress(OSError):
            Path(f"/sys/fs/fuse/connections/{connection}/abort").write_text("1")
        # A forced unmount aborts too, which covers machines that do not mount the folder above.
        detach = ["umount", "-cfl"] if os.geteuid() == 0 else ["fusermount3", "-uz"]
        run(*detach, path, check=False)


def destroy(directory):
    """Ends every mount and server below `directory`, whatever its state, and deletes it."""
    abort_mounts(directory)
    for lock in [*directory.glob("**/pid"), *directory.glob("**/cluster.key")]:
        while pid := lock_holder(lock):
            await_exit(pid, signal.SIGKILL)
    shutil.rmtree(directory, ignore_errors=True)


class Mount:
    """A mount point and its daemon. `mount / "name"` is a path on it."""

    def __init__(self, cluster, path, options):
        self.cluster = cluster
        self.path = path
        self.options = options
        self.log = path.with_suffix(".log")
        self.pid = None

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.path)

    @property
    def mounted(self):
        return self.path in mounts_under(self.path)

    def mount(self):
        self.path.mkdir(exist_ok=True)
        options = ",".join([f"log={self.log}", *self.options])
        redfs("mount", self.cluster.config, self.path, "-o", options)
        self.pid = redfs_json("stats", self.path)["pid"]
        return self

    def unmount(self, wait=True):
        """With `wait`, returns only once the daemon has exited."""
        run(*(["umount", "-c"] if os.geteuid() == 0 else ["fusermount3", "-u"]), self.path)
        if wait and self.pid:
            await_exit(self.pid)
            self.pid = None

    def remount(self):
        """Starts a new daemon, so that nothing comes from a cache."""
        if self.mounted:
            self.unmount()
        return self.mount()

    def kill(self):
        """kill -9 of the daemon. The dead mount is detached, so mount() works again."""
        await_exit(self.pid, signal.SIGKILL)
        self.pid = None
        abort_mounts(self.path)

    def counters(self):
        return redfs_json("stats", self.path)["counters"]

    def layout(self, name):
        return redfs_json("layout", self.path / name)


class Cluster:
    """A one-machine cluster in `home`/cluster. Its servers are "meta", "node1", "node2", ..."""

    def __init__(self, home, nodes=6, size="8G", flags=()):
        self.home = home
        self.directory = home / "cluster"
        self.config = self.directory / "cluster.toml"
        self.key = self.directory / "cluster.key"
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self.servers = ["meta", *self.nodes]
        self.mounts = []
        self._size = size
        self._flags = flags
        self._paused = set()

    def up(self):
        """Starts the cluster, or whatever is dead of it."""
        redfs("up", self.directory, "--nodes", len(self.nodes), "--size", self._size, *self._flags)
        return self

    def down(self):
        redfs("down", self.directory)

    def pid(self, server):
        """None unless the server is running."""
        return lock_holder(self.directory / server / "pid")

    def kill(self, *servers):
        """kill -9. Returns once the processes have gone."""
        pids = [self.pid(server) for server in servers]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            await_exit(pid)
        self._paused -= set(servers)

    def pause(self, *servers):
        for server in servers:
            os.kill(self.pid(server), signal.SIGSTOP)
            self._paused.add(server)

    def resume(self, *servers):
        for server in servers:
            os.kill(self.pid(server), signal.SIGCONT)
            self._paused.discard(server)

    def configure(self, server, **settings):
        """Adds keys to a server's configuration, and restarts it: configure("meta", lease=2)."""
        config = self.directory / server / "config.toml"
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        config.write_text("".join(lines) + config.read_text())
        await_exit(self.pid(server), signal.SIGTERM)
        self.up()

    def mount(self, *options):
        """Makes one more mount, with options such as "ro" or "io_timeout=5"."""
        mount = Mount(self, self.home / f"mount{len(self.mounts) + 1}", options)
        self.mounts.append(mount)
        return mount.mount()

    def status(self):
        return redfs_json("status", self.config)

    def logs(self):
        paths = [self.directory / server / "log" for server in self.servers]
        paths += [mount.log for mount in self.mounts]
        return {path: path.read_text(errors="replace") for path in paths if path.exists()}

    def close(self):
        """Stops everything in good order, so that leaks are reported, and deletes it."""
        try:
            self.resume(*self._paused)
            for mount in self.mounts:
                if mount.mounted:
                    mount.unmount()
            if any(self.pid(server) for server in self.servers):
                self.down()
        finally:
            logs = self.logs()
            destroy(self.home)
            for path, text in logs.items():
                print(f"--- {path}", *text.splitlines()[-30:], sep="\n")
        for path, text in logs.items():
            assert not SANITIZER_REPORT.search(text), f"{path}:\n{text}"
