"""Two machines made of namespaces, with a cable between them and nothing else."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from cluster import run

ADDRESSES = {"alpha": "fd00:5::1", "beta": "fd00:5::2"}


class Host:
    """Has its own name, network, mounts and processes. They all end with `stack`."""

    def __init__(self, stack, name, hosts_file):
        self._stack = stack
        # Copies of other tests' mounts would keep their daemons alive.
        setup = ('umount -aclq -t fuse.redfuse; hostname "$1" && mount --bind "$2" /etc/hosts && '
                 'ip link set lo up && echo && cat')
        holder = stack.enter_context(subprocess.Popen(
            ["unshare", "--uts", "--net", "--mount", "--pid", "--fork", "--kill-child",
             "--mount-proc", "sh", "-c", setup, "sh", name, hosts_file],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        self.pid = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        self._enter = ["nsenter", f"--target={self.pid}", "--uts", "--net", "--mount", "--pid"]

    def run(self, *command, **options):
        return run(*self._enter, *command, **options)

    def start(self, *command, log):
        with open(log, "ab") as output:
            self._stack.callback(subprocess.Popen(
                [*self._enter, *command], stdin=subprocess.DEVNULL, stdout=output,
                stderr=output).wait)


@contextlib.contextmanager
def two_hosts(scratch):
    """Yields alpha and beta. Each calls its end of the cable eth0, and speaks only IPv6 there."""
    hosts_file = scratch / "hosts"
    lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
    hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 trap\n" + "".join(lines))
    with contextlib.ExitStack() as stack:
        alpha, beta = hosts = [Host(stack, name, hosts_file) for name in ADDRESSES]
        try:
            run("ip", "link", "add", "eth0", "netns", alpha.pid, "type", "veth",
                "peer", "name", "eth0", "netns", beta.pid)
            for host, address in zip(hosts, ADDRESSES.values()):
                host.run("ip", "address", "add", f"{address}/64", "dev", "eth0", "nodad")
                host.run("ip", "link", "set", "eth0", "up")
            yield alpha, beta
        finally:
            for host in reversed(hosts):
                os.kill(host.pid, signal.SIGKILL)  # The first process takes the others with it.
