"""What a test's own servers do with peers that lack the key, or have it and break the protocol."""

import contextlib
import os
import re
import select
import socket
import ssl
import struct
import subprocess
import time
from pathlib import Path

import pytest

from cluster import BUILD, ROOT, redfs, run, wait_until
from helpers import MIB, data

VERSION = int(re.search(r"kProtocolVersion = (\d+)", (ROOT / "rpc/secure_socket.h").read_text())[1])
SERVERS = ["meta", "node1"]
PREFIX_BYTES = 256
META_STATUS, STORE_APPEND = 100, 1
DROP_LIMIT_SECONDS = 30  # Ten times what it takes on an idle machine.


def hello(version=VERSION):
    """Asks to stay inside TLS, which is all that openssl can speak."""
    return struct.pack("<II", version, 1)


def batch(control=PREFIX_BYTES, message=0, payload=0, method=META_STATUS):
    """The start of a batch with one request, as in rpc/frame.h."""
    header = struct.pack("<IHHQ", control, 1, 0, 0)
    frame = struct.pack("<QIIHBBi", 1, message, payload, method, 1, 0, 0)
    return (header + frame).ljust(PREFIX_BYTES, b"\0")


def address_of(cluster, server):
    return (cluster.directory / server / "address").read_text().strip()


def dial(cluster, server):
    host, port = address_of(cluster, server).split(":")
    return socket.create_connection((host, int(port)), timeout=DROP_LIMIT_SECONDS)


def read_until_dropped(peer):
    answer = b""
    with peer, contextlib.suppress(ConnectionResetError):
        while part := peer.recv(4096):
            answer += part
    return answer


@contextlib.contextmanager
def openssl(*arguments, key, sending):
    with subprocess.Popen(["openssl", *arguments, "-tls1_3", "-psk_identity", "redfs", "-psk", key],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                          bufsize=0) as process:
        try:
            process.stdin.write(sending)
            yield process
        finally:
            process.kill()


def member(cluster, server, sending, key=None):
    """A peer that shakes hands, sends the bytes, and exits only when it is dropped."""
    return openssl("s_client", "-quiet", "-connect", address_of(cluster, server),
                   key=key or cluster.key.read_text().strip(), sending=sending)


def answer_to(peer):
    peer.wait(DROP_LIMIT_SECONDS)
    return peer.stdout.read()


@contextlib.contextmanager
def growing_by_less_than(limit, cluster):
    def peaks():
        statuses = [Path(f"/proc/{cluster.pid(server)}/status").read_text() for server in SERVERS]
        return [int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 for status in statuses]

    before = peaks()
    yield
    if "sanitize" not in BUILD.name:  # ASan holds on to freed memory.
        assert all(now - then < limit for now, then in zip(peaks(), before)), (before, peaks())


@pytest.fixture(autouse=True)
def servers_carry_on(shared_cluster, folder):
    pids = [shared_cluster.pid(server) for server in SERVERS]
    yield
    (folder / "file").write_bytes(data(MIB))
    assert (folder / "file").read_bytes() == data(MIB)
    assert [shared_cluster.pid(server) for server in SERVERS] == pids


@pytest.mark.parametrize("server", SERVERS)
def test_only_the_key_gets_an_answer(shared_cluster, server):
    with member(shared_cluster, server, hello() + batch()) as peer:
        assert peer.stdout.read(len(hello())).startswith(hello()[:4])
        assert peer.stdout.read(1)
    with member(shared_cluster, server, hello() + batch(), key=os.urandom(32).hex()) as peer:
        assert answer_to(peer) == b""

    for request in (batch(), hello() + batch(), b"GET / HTTP/1.0\r\n\r\n"):
        peer = dial(shared_cluster, server)
        peer.sendall(request)
        answer = read_until_dropped(peer)
        assert answer == b"" or (len(answer) == 7 and answer[0] == 21), "more than a TLS alert"

    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    with dial(shared_cluster, server) as peer, pytest.raises((ssl.SSLError, ConnectionError)):
        trusting.wrap_socket(peer)


def test_silent_truncated_oversized_and_slow_handshakes_are_dropped(shared_cluster):
    def client_hello(claimed):
        return b"\x16\x03\x01\x40\x00\x01" + claimed.to_bytes(3, "big") + b"\x03\x03"

    openings = [b"", b"\x16\x03", client_hello(100_000), client_hello(0xFFFFFF) + bytes(16384)]
    with growing_by_less_than(100 * MIB, shared_cluster):  # The claims add up to 800 MiB.
        peers = []
        for server in SERVERS:
            for opening in openings * 50:
                peers.append(dial(shared_cluster, server))
                peers[-1].sendall(opening)
        redfs("status", shared_cluster.config)

        slow = [dial(shared_cluster, server) for server in SERVERS]
        for byte in client_hello(1000) + bytes(10 * DROP_LIMIT_SECONDS):
            for peer in slow:
                with contextlib.suppress(ConnectionError):
                    peer.send(bytes([byte]))
            time.sleep(0.1)  # The pace of the trickle.
            if len(select.select(slow, [], [], 0)[0]) == len(slow):
                break
        else:
            pytest.fail("a trickle kept a handshake alive")
        assert all(len(read_until_dropped(peer)) <= 7 for peer in peers + slow)


def test_oversized_and_truncated_requests_are_dropped(shared_cluster):
    requests = [batch(control=0xFFFFFFFF), batch(message=0xFFFFFFFF), batch(payload=0xFFFFFFFF),
                batch()[:100], batch(payload=4 * MIB, method=STORE_APPEND) + b"some",
                *[batch(control=4 * MIB, message=4 * MIB - 40)] * 16]
    with growing_by_less_than(32 * MIB, shared_cluster), contextlib.ExitStack() as stack:
        peers = [stack.enter_context(member(shared_cluster, server, hello() + request))
                 for server in SERVERS for request in requests]
        assert all(answer_to(peer).startswith(hello()[:4]) for peer in peers)


@pytest.mark.full
def test_a_request_that_trickles_in_is_dropped(shared_cluster):
    request = hello() + batch(control=MIB, message=MIB - 40)
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(member(shared_cluster, server, request)) for server in SERVERS]

        def all_dropped():
            for peer in peers:
                with contextlib.suppress(BrokenPipeError):
                    peer.stdin.write(b"x")
            return all(peer.poll() is not None for peer in peers)

        wait_until(all_dropped, "the trickles to be dropped", seconds=90)


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_refuses_another_protocol_version(shared_cluster, server):
    log = shared_cluster.directory / server / "log"

    def refused_and_logged():  # A server logs at most one refusal a second.
        with member(shared_cluster, server, hello(999) + batch()) as peer:
            assert len(answer_to(peer)) == len(hello())
        return f"version 999 and this program version {VERSION}" in log.read_text()

    wait_until(refused_and_logged, "the refusal to be logged")


def test_a_client_refuses_another_protocol_version(shared_cluster):
    with openssl("s_server", "-nocert", "-num_tickets", "0", "-accept", "127.0.0.1:0",
                 key=shared_cluster.key.read_text().strip(), sending=b"") as server:
        address = next(line for line in server.stdout if line.startswith(b"ACCEPT")).split()[1]
        server.stdin.write(hello(999))
        result = redfs("status", address.decode(), "--keyfile", shared_cluster.key, check=False)
    assert result.returncode == 1
    assert "version 999" in result.stderr and "same version" in result.stderr


@pytest.mark.full
def test_fuzz_the_frame_decoder_and_the_handlers():
    assert run(ROOT / "scripts/fuzz", 10).stdout.count("DONE") == 3
