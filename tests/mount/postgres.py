#!/usr/bin/python3
"""Real PostgreSQL servers from Debian's package, which listen only on a socket in their folder.

As a program, it runs a command with $REDFS_TEST_POSTGRES naming a database of such a server.
Arguments like --NAME=VALUE before the command are settings of the server.
"""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

OWNER = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.


def binaries():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert found, "install the package postgresql"
    return found[-1].parent


def as_owner(program, *arguments):
    """The command, which is ended when the process that starts it dies."""
    switch = ["--reuid", OWNER, "--regid", OWNER, "--clear-groups"] if OWNER else []
    return ["setpriv", *switch, "--pdeathsig", "QUIT", str(binaries() / program),
            *map(str, arguments)]


def call(program, *arguments):
    result = subprocess.run(as_owner(program, *arguments), capture_output=True, text=True, cwd="/",
                            timeout=120)
    assert result.returncode == 0, f"{program} failed: {result.stdout}{result.stderr}"
    return result.stdout.strip()


class Postgres:
    """A running server. With `primary`, it is a standby of that one."""

    def __init__(self, home, primary=None, **settings):
        self.home = Path(tempfile.mkdtemp(prefix="pg", dir=home))
        if OWNER:
            shutil.chown(self.home, OWNER)
        self.data = self.home / "data"
        self.password = primary.password if primary else secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._settings = {"listen_addresses": "", "unix_socket_directories": self.home, **settings}
        self._process = None
        if primary:
            call("pg_basebackup", "-h", primary.home, "-U", "postgres", "-D", self.data, "-R",
                 "--checkpoint=fast", "--no-sync")
        else:
            call("initdb", "-D", self.data, "-U", "postgres", "--no-sync", "--locale=C")
            (self.data / "pg_hba.conf").write_text(
                "local all,replication postgres trust\nlocal all redfs md5\n")
        self.start()
        if not primary:
            self.sql("SET password_encryption = md5",  # Quick to check.
                     f"CREATE ROLE redfs LOGIN PASSWORD '{self.password}'",
                     "GRANT pg_signal_backend TO redfs")

    def start(self):
        options = [f"--{key}={value}" for key, value in self._settings.items()]
        with open(self.home / "log", "ab") as log:
            self._process = subprocess.Popen(as_owner("postgres", "-D", self.data, *options),
                                             stdout=log, stderr=log, cwd="/")
        deadline = time.monotonic() + 60
        while subprocess.run(as_owner("pg_isready", "-qh", self.home, "-U", "postgres"),
                             cwd="/").returncode != 0:
            assert self._process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def crash(self):
        """Ends it with no checkpoint and no good-bye, as a power cut would."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def promote(self):
        call("pg_ctl", "promote", "-D", self.data)

    def sql(self, *statements, database="postgres"):
        commands = [word for statement in statements for word in ("-c", statement)]
        return call("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-h", self.home, "-U", "postgres",
                    "-d", database, *commands)

    def set(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'", "SELECT pg_reload_conf()")

    def new_database(self):
        name = f"redfs{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER redfs")
        return name

    def url(self, database, *others):
        """With `others`, it names those servers too."""
        hosts = ",".join(quote(str(server.home), safe="") for server in (self, *others))
        return f"postgresql://redfs:{self.password}@{hosts}/{database}"

    def log(self):
        return (self.home / "log").read_text(errors="replace")

    def close(self):
        self.crash()
        shutil.rmtree(self.home)


def main():
    flags = list(itertools.takewhile(lambda word: word.startswith("--"), sys.argv[1:]))
    settings = dict(flag[2:].split("=", 1) for flag in flags)
    with contextlib.closing(Postgres(os.environ.get("TMPDIR", "/var/tmp"), **settings)) as server:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        os.environ["REDFS_TEST_POSTGRES"] = server.url(server.new_database())
        return subprocess.run(sys.argv[1 + len(flags):]).returncode


if __name__ == "__main__":
    sys.exit(main())
