"""Follows docs/deploy.md on twelve machines made of namespaces, and then breaks them under load.

The page's commands run as they are written, with these stand-ins: `apt-get`, `systemctl` and `scp`
are the functions in deploy_tools.sh, and a file takes the place of the NVMe drive.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from cluster import REDFS, ROOT, SANITIZER_REPORT, run, wait_until
from helpers import needs_root
from hosts import Host

HERE = Path(__file__).parent
METAS = ["meta1", "meta2"]
CLIENTS = ["client1", "client2"]
NAMES = ["db1", "db2", *METAS, *(f"node{number}" for number in range(1, 7)), *CLIENTS]
ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate(NAMES, 1)}
DRIVE = "/dev/nvme1n1"


def steps(text):
    """The (machines, commands) of each "On `a` and `b`:" that a block of shell follows."""
    for where, commands in re.findall(r"^On (`.*):\n\n```sh\n((?s:.*?))```", text, re.MULTILINE):
        names = []
        for first, last in re.findall(r"`(\w+)`(?: to `(\w+)`)?", where):
            names += NAMES[NAMES.index(first):NAMES.index(last or first) + 1]
        yield names, commands


class Rack:
    """The machines hang on one switch, which is a namespace too, and reach nothing else."""

    def __init__(self, stack, home):
        self.home = home
        hosts_file = home / "hosts"
        hosts_file.write_text("127.0.0.1 localhost\n" +
                              "".join(f"{ADDRESSES[name]} {name}\n" for name in NAMES))
        (home / "sbin").mkdir()
        for program in ("redfs", "mount.redfuse"):
            (home / "sbin" / program).symlink_to(REDFS.with_name(program))
        self.hosts = {name: Host(stack, name, hosts_file) for name in ["switch", *NAMES]}
        switch = self.hosts["switch"]
        switch.run("ip", "link", "add", "rack", "up", "type", "bridge")
        for name in NAMES:
            run("ip", "link", "add", name, "netns", switch.pid, "type", "veth",
                "peer", "name", "eth0", "netns", self.hosts[name].pid)
            switch.run("ip", "link", "set", name, "master", "rack", "up")
            self.shell(name, f"boot {ADDRESSES[name]}")

    def close(self):
        for name in reversed(list(self.hosts)):
            self.power_off(name)

    def power_off(self, name):
        os.kill(self.hosts.pop(name).pid, signal.SIGKILL)

    def shell(self, name, commands, **options):
        script = f"set -e; . {HERE}/deploy_tools.sh\n{commands}"
        return self.hosts[name].run("env", "-i", f"RACK={self.home}", f"CHECKOUT={ROOT}",
                                    *(f"{key}={value}" for key, value in os.environ.items()
                                      if key.endswith("SAN_OPTIONS")),
                                    "bash", "-c", script, timeout=120, **options)

    def follow(self, text):
        found = list(steps(text))
        assert len(found) == text.count("```sh")
        for names, commands in found:
            commands = commands.replace(DRIVE, "/var/lib/drive --size 1G")
            assert "/dev/" not in commands
            for name in names:
                self.shell(name, commands)

    def start(self, name, *arguments):
        """Runs deploy_load.py there. Returns the file that its output goes to."""
        output = self.home / name / f"{arguments[0]}.out"
        self.hosts[name].start(sys.executable, HERE / "deploy_load.py", *arguments, log=output)
        return output

    def cut(self, name, *spared):
        rules = "".join(f"ip saddr {ADDRESSES[other]} accept; ip daddr {ADDRESSES[other]} accept; "
                        for other in spared)
        chains = "".join(f"chain {hook} {{ type filter hook {hook} priority 0; "
                         f"{side} lo accept; {rules}drop; }}\n"
                         for hook, side in (("input", "iif"), ("output", "oif")))
        self.hosts[name].run("nft", "-f", "-", input=f"table inet cut {{\n{chains}}}\n")

    def mend(self, name):
        self.hosts[name].run("nft", "delete", "table", "inet", "cut")

    def status(self):
        result = self.shell("client1", "redfs status /etc/redfs --json", check=False)
        return json.loads(result.stdout) if result.stdout else {}

    def logs(self):
        return {path: path.read_text(errors="replace")
                for path in sorted(self.home.glob("*/log/redfs-*.log"))}

    def active(self):
        """The server that began the latest term."""
        return max((int(term), path.parts[-3]) for path, text in self.logs().items()
                   for term in re.findall(r"is active, in term (\d+)", text))[1]


@pytest.fixture
def rack(scratch):
    with contextlib.ExitStack() as stack:
        made = Rack(stack, scratch)
        stack.callback(made.close)
        yield made
    for path, text in made.logs().items():
        print(f"--- {path}", *text.splitlines()[-25:], sep="\n")
        assert not SANITIZER_REPORT.search(text)


def numbers_in(path):
    """The whole lines so far, each as a list of numbers. A traceback fails the test."""
    text = path.read_text()
    assert re.fullmatch(r"[\d. \n]*", text), text[-2000:]
    return [[float(word) for word in line.split()] for line in text.split("\n")[:-1]]


@pytest.mark.full
@pytest.mark.time_limit(900)
@needs_root
def test_the_cluster_of_the_manual_survives_its_servers(rack, capsys):
    setup, promotion = (ROOT / "docs/deploy.md").read_text().split("## Promoting the standby")
    rack.follow(setup)
    wait_until(lambda: sum(device["up"] for device in rack.status().get("devices", [])) == 6)
    report = rack.shell("client1", "redfs status /etc/redfs").stdout
    assert "2 copies" in report and "Problem:" not in report, report
    password = (rack.home / "meta1/redfs/pgpass").read_text().strip().split(":")[-1]
    assert rack.shell("db1", "cd /; runuser -u postgres -- psql -Atc \"SELECT bool_and(ssl) FROM "
                      "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'redfs'\""
                      ).stdout == "t\n"

    stop = rack.home / "stop"
    loads = [rack.start(name, "work", name, stop) for name in CLIENTS]
    pauses = {}

    def settle():
        """Waits until both programs have done some more rounds."""
        now = time.monotonic()
        wait_until(lambda: all(sum(at > now for at, in numbers_in(load)) >= 20 for load in loads),
                   "the programs to go on", 120)

    @contextlib.contextmanager
    def fault(name):
        settle()
        began = time.monotonic()
        yield
        settle()
        pauses[name] = max(later[0] - earlier[0] for rounds in map(numbers_in, loads)
                           for earlier, later in zip(rounds, rounds[1:]) if later[0] > began)

    def await_takeover(server):
        wait_until(lambda: rack.active() != server, f"a takeover from {server}")

    with fault("kill -9 of the active server"):
        server = rack.active()
        rack.shell(server, "kill -9 $(cat /run/redfs-meta.pid)")
        await_takeover(server)
    rack.shell(server, "systemctl start redfs-meta")

    # Each server is asked from its own machine, which no cut separates it from.
    stop_asking = rack.home / "stop-asking"
    probes = {name: rack.start(name, "ask", REDFS, name, stop_asking) for name in METAS}
    server = rack.active()
    wait_until(lambda: numbers_in(probes[server]), "an answer")
    with fault("the active server cut off"):
        rack.cut(server)
        await_takeover(server)
    rack.mend(server)
    wait_until(lambda: numbers_in(probes[rack.active()]), "an answer")
    settle()
    stop_asking.touch()
    last_asked = max(asked for asked, _ in numbers_in(probes[server]))
    first_answered = min(answered for _, answered in numbers_in(probes[rack.active()]))
    assert last_asked < first_answered

    with fault("the active server cut off from all but the databases"):
        server = rack.active()
        rack.cut(server, "db1", "db2")
        await_takeover(server)
    rack.mend(server)

    with fault("the primary database lost, and the standby promoted"):
        rack.cut("db1")
        rack.power_off("db1")
        rack.follow(promotion)
    wait_until(lambda: "one copy" in rack.status().get("metadata_redundancy", ""), "one copy")

    stop.touch()
    wait_until(lambda: all((rack.home / f"stop.{name}").exists() for name in CLIENTS), "the end")
    rounds = [len(numbers_in(load)) for load in loads]
    rack.shell("client1", "umount /mnt/redfs; mount /mnt/redfs")
    rack.hosts["client1"].run(sys.executable, HERE / "deploy_load.py", "check",
                              *(f"{name}={count}" for name, count in zip(CLIENTS, rounds)))
    rack.shell("client1", "redfs fsck /etc/redfs")
    assert password not in report + "".join(rack.logs().values())
    with capsys.disabled():
        print(f"\n{sum(rounds)} rounds, none lost. The longest pause (the target is 15 s):")
        for name, seconds in pauses.items():
            print(f"{seconds:6.1f} s  {name}")
