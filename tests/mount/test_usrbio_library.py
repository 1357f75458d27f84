"""The C libraries, their example, the ring's fuzzer and `redfs bench`."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from cluster import BUILD, REDFS, ROOT, redfs, redfs_json, run, wait_until
from rings import MIB, await_no_mappings

LIBRARIES = BUILD / "usrbio/lib"
PROGRAMS = BUILD / "tests/usrbio"


@pytest.mark.parametrize("source", ["library_test", "daemon_test", "hf3fs_test"])
def test_cpp_cases_on_a_mount(shared_mount, source):
    result = run(PROGRAMS / "on_mount_test", "--filenames-as-tags", f"[#{source}]~[death]",
                 env=os.environ | {"REDFS_TEST_MOUNT": str(shared_mount)})
    assert "All tests passed" in result.stdout
    await_no_mappings(shared_mount)


def test_the_library_reports_a_dead_daemon(mount):
    settings = {"REDFS_TEST_MOUNT": str(mount), "REDFS_TEST_DAEMON": str(mount.pid)}
    result = run(PROGRAMS / "on_mount_test", "[death]", env=os.environ | settings)
    assert "All tests passed" in result.stdout
    mount.kill()


@pytest.mark.parametrize("file, prefix, count", [("libredfs.so.1", "redfs_", 13),
                                                 ("libhf3fs_api_shared.so", "hf3fs_", 21)])
def test_a_library_exports_its_interface_and_needs_only_the_runtime(file, prefix, count):
    symbols = [line.split() for line in run("nm", "-DP", LIBRARIES / file).stdout.splitlines()]
    exported = [name for name, kind, *_ in symbols if kind not in "UAwv"]
    assert len(exported) == count and all(name.startswith(prefix) for name in exported)
    dynamic = run("readelf", "-d", LIBRARIES / file).stdout.splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in dynamic if "(NEEDED)" in line}
    assert needed <= {"libc", "libm", "libstdc++", "libgcc_s", "libasan", "libubsan"}
    assert any("(SONAME)" in line and f"[{file}]" in line for line in dynamic)


def test_the_c_example_builds_as_c99_with_pkg_config(scratch):
    flags = run("pkg-config", "--cflags", "--libs", "redfs",
                env=os.environ | {"PKG_CONFIG_PATH": str(BUILD / "meson-uninstalled")}).stdout
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-include", "hf3fs_usrbio.h",
        ROOT / "examples/read_file.c", *flags.split(), "-o", scratch / "read_file")


@pytest.mark.parametrize("size", [0, MIB, 21 * MIB + 5])
def test_the_c_example_reads_a_file(folder, size):
    data = random.Random(size).randbytes(size)
    (folder / "data").write_bytes(data)
    assert subprocess.check_output([PROGRAMS / "read_file", folder / "data"]) == data


def test_the_c_example_says_when_a_file_is_not_on_redfs():
    result = run(PROGRAMS / "read_file", __file__, check=False)
    assert result.returncode == 1 and "Not on a RedFS mount" in result.stderr


def test_bench_runs_every_load_through_both_interfaces(folder):
    report = redfs_json("bench", folder, "--size=4M", "--time=0.1", "--files=20", "--jobs=3")
    results = {(result["load"], result["through"]): result for result in report["results"]}
    assert report["checked"] and len(results) == 14
    for through in ("fuse", "ring"):
        assert results["seq-read", through]["bytes"] == 4 * MIB
        assert results["small-write", through]["requests"] == 20
    for result in results.values():
        assert 0 < result["p50_us"] <= result["p99_us"] <= result["p999_us"]
        assert result["p999_us"] <= result["seconds"] * 1.02e6
    assert not list(folder.iterdir())


def start_endless_bench(folder):
    bench = subprocess.Popen(
        [REDFS, "bench", folder, "--size=1M", "--time=100", "--load=rand-read-128k",
         "--through=ring"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: "through ring" in bench.stderr.readline(), "a line of progress")
    return bench


def test_bench_notices_a_wrong_byte(folder):
    with start_endless_bench(folder) as bench:
        with open(next(folder.glob("*/large")), "r+b") as file:
            wrong = bytes([file.read(1)[0] ^ 1])
            os.pwrite(file.fileno(), wrong, 0)
        assert "are not those written" in bench.stderr.read()
    assert bench.returncode == 1 and not list(folder.iterdir())


def test_bench_cleans_up_when_interrupted(folder):
    with start_endless_bench(folder) as bench:
        bench.send_signal(signal.SIGINT)
        assert "interrupted" in bench.stderr.read()
    assert not list(folder.iterdir())


def test_bench_only_reads_an_existing_file(folder):
    (folder / "data").write_bytes(b"x" * MIB)
    assert "not checked" in redfs("bench", folder / "data", "--time=0.05").stdout
    assert "needs a folder" in redfs("bench", folder / "data", "--load=seq-write",
                                     check=False).stderr
    assert (folder / "data").read_bytes() == b"x" * MIB


def test_bench_explains_bad_arguments(folder, scratch):
    assert "Not on a RedFS mount" in redfs("bench", scratch, check=False).stderr
    assert "seq-read" in redfs("bench", folder, "--load=nonsense", check=False).stderr


@pytest.mark.full
def test_fuzz_the_ring_reader(scratch):
    run("clang++", "-std=c++20", "-O1", "-g", "-fsanitize=fuzzer,address,undefined",
        "-fno-sanitize-recover=all", "-I", ROOT, ROOT / "tests/usrbio/ring_fuzzer.cc",
        ROOT / "usrbio/ring_reader.cc", "-o", scratch / "fuzzer")
    assert "DONE" in run(scratch / "fuzzer", "-max_total_time=20", cwd=scratch).stderr


@pytest.mark.full
def test_the_ring_benchmark_runs(scratch):
    output = run(sys.executable, ROOT / "scripts/benchmark", "--only=rings", "--runs=1",
                 "--rings-gib=0.02", "--rings-seconds=0.2", "--dir", scratch, "--tmpfs", scratch,
                 "--json", env=os.environ | {"REDFS_BUILD": str(BUILD)}).stdout
    ratios = json.loads(output)["rings"]["ratios"]
    assert len(ratios) == 7 and min(ratios.values()) > 0
