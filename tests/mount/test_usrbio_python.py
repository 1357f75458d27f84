"""The redfs package, and the examples that use it."""

import errno
import gc
import io
import json
import mmap
import os
import pickle
import random
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from cluster import ROOT, run
from rings import MIB, counting, installed, python_command, shared_mappings


@pytest.fixture
def redfs(pytestconfig):
    yield installed(pytestconfig)
    gc.collect()  # A traceback may hold a ring, which holds its mount.


def make_files(folder, sizes):
    chance = random.Random(1)
    files = {folder / f"file {index}": chance.randbytes(size) for index, size in enumerate(sizes)}
    for path, data in files.items():
        path.write_bytes(data)
    return files


def safetensors(table, body):
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + body


def test_ranges_land_in_any_writable_buffer(redfs, folder):
    [(path, data)] = make_files(folder, [MIB]).items()
    matrix = numpy.zeros((100, 3), dtype=numpy.float64)
    plain = bytearray(5000)
    with redfs.Ring(folder) as ring:
        shared = numpy.frombuffer(ring.allocate(9000), dtype=numpy.int16)
    counts = redfs.read_ranges([(path, 1, matrix), (str(path), numpy.int64(MIB - 7), plain),
                                (bytes(path), 4095, shared[1:]), (path, 0, bytearray())])
    assert counts == [2400, 7, 8998, 0]
    assert matrix.tobytes() == data[1:2401]
    assert plain == data[-7:].ljust(5000, b"\0")
    assert shared.tobytes() == b"\0\0" + data[4095:][:8998]


def test_only_ordinary_memory_is_staged(redfs, shared_cluster):
    mount = shared_cluster.mount()
    [path] = make_files(mount, [5000])
    with redfs.Ring(mount) as ring:
        ring.read([(path, 0, ring.allocate(5000)[10:])])
        assert "redfs-buffer" not in open("/proc/self/maps").read()
        ring.read([(path, 0, bytearray(10))])
        assert "redfs-buffer" in open("/proc/self/maps").read()
        assert shared_mappings(mount) >= 2


def test_a_batch_may_exceed_the_ring_and_its_staging_memory(redfs, folder):
    chance = random.Random(2)
    data = chance.randbytes(20 * MIB + 3)
    with redfs.Ring(folder, entries=40) as ring, redfs.File(folder / "file", "w+") as file:
        ring.write([(file, 0, data)])
        sizes = [chance.randrange(chance.choice([100, 3 * MIB])) for _ in range(50)] + [40 * MIB]
        ranges = [(file, chance.randrange(len(data)), bytearray(size)) for size in sizes]
        for (_, offset, buffer), count in zip(ranges, ring.read(ranges), strict=True):
            assert buffer[:count] == data[offset:offset + len(buffer)]


def test_more_files_than_descriptors_are_read_whole(redfs, folder):
    files = make_files(folder, [0, 1, 5000, 110_000] + [0] * 200 + [10])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert redfs.read_files(files) == list(files.values())
        assert redfs.read_ranges((path, 0, bytearray(1)) for path in files) == [
            min(len(data), 1) for data in files.values()]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"),
                    reason="needs transparent huge pages")
def test_only_memory_that_a_read_fills_is_offered_huge_pages(redfs, folder):
    def advised():
        with open("/proc/self/smaps") as file:
            areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", file.read(), re.M | re.S)
        spans = [(int(start, 16) - address, int(end, 16) - address)
                 for start, end, flags in areas if "hg" in flags.split()]
        return [(start, end) for start, end in spans if end > 0 and start < len(memory)]

    [(path, data)] = make_files(folder, [7 * MIB]).items()
    memory = numpy.frombuffer(mmap.mmap(-1, 16 * MIB, mmap.MAP_PRIVATE), dtype=numpy.uint8)
    address = memory.ctypes.data
    assert redfs.read_ranges([(path, 0, memory[100:100 + len(data)])]) == [len(data)]
    assert memory[100:100 + len(data)].tobytes() == data
    [(start, end)] = advised()
    assert 100 <= start and start + 4 * MIB <= end <= 100 + len(data)


def test_files_are_read_into_given_buffers_if_they_fit(redfs, folder):
    files = make_files(folder, [100, 7])
    rows = numpy.zeros((2, 25), dtype=numpy.int32)
    assert redfs.read_files(files, into=rows) == list(files.values())
    assert rows[1].tobytes() == files[folder / "file 1"].ljust(100, b"\0")
    with pytest.raises(ValueError, match="100 bytes, but its buffer holds 99"):
        redfs.read_files(files, into=[bytearray(99)] * 2)


def test_a_path_that_is_not_redfs_is_named_and_left_alone(redfs, scratch, folder):
    (scratch / "local").write_bytes(b"precious")
    assert redfs.is_redfs(folder) and not redfs.is_redfs(scratch)
    for call in (redfs.Ring, redfs.File, redfs.open, lambda path: redfs.open(path, "wb"),
                 lambda path: redfs.read_files([path]),
                 lambda path: redfs.load_safetensors(path, "numpy")):
        with pytest.raises(redfs.NotRedFSError, match="Not on a RedFS mount.*local"):
            call(scratch / "local")
    with pytest.raises(redfs.NotRedFSError):
        redfs.open(scratch / "new", "wb")
    assert os.listdir(scratch) == ["local"] and (scratch / "local").read_bytes() == b"precious"


def test_mistakes_raise_and_leave_the_ring_usable(redfs, shared_cluster, folder):
    [path] = make_files(folder, [10])
    elsewhere = shared_cluster.mount() / folder.name / path.name
    with redfs.Ring(folder) as ring:
        with redfs.File(path) as closed:
            pass
        for kind, item in [(ValueError, (closed, 0, bytearray(1))),
                           (ValueError, (path, -1, bytearray(1))),
                           (ValueError, (path, 0, numpy.zeros(4)[::2])),
                           (BufferError, (path, 0, b"read-only")),
                           (TypeError, (path, 0, "text")),
                           (FileNotFoundError, (folder / "missing", 0, bytearray(1))),
                           (IsADirectoryError, (folder, 0, bytearray(1)))]:
            with pytest.raises(kind):
                ring.read([item])
        assert pytest.raises(OSError, ring.read_files, [elsewhere]).value.errno == errno.EXDEV
        assert ring.read([(path, 0, bytearray(20))]) == [10]
    with pytest.raises(ValueError, match="closed"):
        ring.read([])


def test_threads_share_a_ring(redfs, folder):
    files = make_files(folder, [50_000] * 8)
    with redfs.Ring(folder) as ring, ThreadPoolExecutor(4) as pool:
        contents = pool.map(lambda path: ring.read_files([path])[0], list(files) * 5)
        assert list(contents) == list(files.values()) * 5


def test_a_program_can_end_while_a_daemon_thread_reads(redfs, folder):
    run(*python_command("""
        import sys, threading, time, redfs

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def prefetch(ring, file):
            while True:
                ring.read([(file, 0, bytearray(100_000))])
                reading.set()

        reading, sys.slow_exit = threading.Event(), SlowExit()
        both = redfs.Ring(sys.argv[1]), redfs.File(sys.argv[1])
        threading.Thread(target=prefetch, args=both, daemon=True).start()
        reading.wait()
        """, *make_files(folder, [100_000])))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_rings_and_files_work_in_worker_processes(redfs, folder, scratch, method):
    [path] = make_files(folder, [50_000])
    (scratch / "job.py").write_text(python_command("""
        import multiprocessing, sys, redfs

        def check(ring, file):
            buffer = bytearray(50_000)
            ring.read([(file, 0, buffer)])
            assert buffer == open(file.path, "rb").read()

        if __name__ == "__main__":
            both = redfs.Ring(sys.argv[1]), redfs.File(sys.argv[1])
            check(*both)
            worker = multiprocessing.get_context(sys.argv[2]).Process(target=check, args=both)
            worker.start()
            worker.join()
            check(*both)
            sys.exit(worker.exitcode)
        """)[-1])
    run(sys.executable, scratch / "job.py", path, method)


def test_the_file_object_behaves_like_one_in_memory(redfs, shared_mount, folder):
    chance = random.Random(3)
    model = io.BytesIO()
    with counting(shared_mount) as grown, redfs.open(folder / "file", "w+b") as file:
        for _ in range(100):
            size = chance.randrange(chance.choice([100, 100, 2 * MIB]))
            method, *arguments = chance.choice([
                ("write", chance.randbytes(size + 1)), ("read", size), ("readline",), ("tell",),
                ("seek", size), ("seek", 0, os.SEEK_END), ("read",)])
            assert getattr(file, method)(*arguments) == getattr(model, method)(*arguments), method
    assert (folder / "file").read_bytes() == model.getvalue()
    assert grown["usrbio_written_bytes_total"] >= MIB and grown["usrbio_read_bytes_total"] >= MIB


def test_the_file_object_appends_and_serves_pickle_and_numpy(redfs, folder):
    array = numpy.arange(500_000)
    with redfs.open(folder / "file", "xb") as file:
        pickle.dump("first", file)
    with redfs.open(folder / "file", "ab") as file:
        pickle.dump(array, file, protocol=5)
    with redfs.open(folder / "file") as file:
        assert pickle.load(file) == "first" and (pickle.load(file) == array).all()
    with redfs.open(folder / "file", "wb") as file:
        numpy.save(file, array)
    with redfs.open(folder / "file") as file:
        assert (numpy.load(file) == array).all()


def test_safetensors_load_into_numpy(redfs, folder):
    weight = numpy.arange(600_000, dtype=numpy.float32).reshape(1000, 600)
    (folder / "model").write_bytes(safetensors({
        "__metadata__": {"format": "pt"},
        "weight": {"dtype": "F32", "shape": [1000, 600], "data_offsets": [1, 2_400_001]},
        "flag": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]},
        "empty": {"dtype": "I64", "shape": [0, 4], "data_offsets": [1, 1]},
    }, b"\1" + weight.tobytes()))
    tensors = redfs.load_safetensors(folder / "model", "numpy")
    assert tensors["weight"].dtype == weight.dtype and (tensors["weight"] == weight).all()
    assert tensors["flag"].item() is True and tensors["empty"].shape == (0, 4)
    assert list(redfs.load_safetensors(folder / "model", "numpy", names=["flag"])) == ["flag"]


@pytest.mark.parametrize("contents", [
    b"", b"\xff" * 20, safetensors(5, b""), safetensors({"a": {}}, b""),
    safetensors({"a": {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}}, b"x"),
    safetensors({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}, b"x" * 8),
    safetensors({"a": {"dtype": "U8", "shape": [2], "data_offsets": [-1, 1]}}, b"xx"),
    safetensors(dict.fromkeys("ab", {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}), b"x"),
], ids=["empty", "length", "number", "fields", "huge", "shape", "negative", "overlap"])
def test_a_malformed_safetensors_file_is_refused(redfs, folder, contents):
    (folder / "model").write_bytes(contents)
    with pytest.raises(ValueError, match="not a valid safetensors file"):
        redfs.load_safetensors(folder / "model", "numpy")


@pytest.mark.full
def test_torch_tensors_are_filled_in_place(redfs, folder):
    (folder / "model").write_bytes(safetensors(
        {"a": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [0, 4]}}, b"\x80\x3f\x00\xc0"))
    run(*python_command("""
        import sys, pytest, redfs, torch
        path = sys.argv[1]
        loaded = redfs.load_safetensors(path)["a"]
        assert loaded.dtype == torch.bfloat16 and loaded.tolist() == [[1.0], [-2.0]]
        rows = torch.zeros(2, 2, dtype=torch.bfloat16, requires_grad=True)
        redfs.read_ranges([(path, redfs.File(path).size() - 4, rows[1])])
        assert rows.tolist() == [[0, 0], [1, -2]]
        pytest.raises(ValueError, redfs.read_ranges, [(path, 0, rows.t())])
        for zipped in (True, False):
            with redfs.open(path, "wb") as file:
                torch.save(rows, file, _use_new_zipfile_serialization=zipped)
            with redfs.open(path) as file:
                assert torch.equal(torch.load(file), rows)
        """, folder / "model"))


@pytest.mark.full
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_dataset_example(redfs, folder, method):
    files = make_files(folder, [20_000] * 100)
    result = run(sys.executable, ROOT / "examples/dataset.py", folder, "--start-method", method)
    assert result.stdout == f"100 files, whose bytes add up to {sum(map(sum, files.values()))}\n"


@pytest.mark.full
def test_the_checkpoint_example(redfs, shared_mount, folder):
    with counting(shared_mount) as grown:
        run(sys.executable, ROOT / "examples/checkpoint.py", folder / "model.pt")
    assert os.listdir(folder) == ["model.pt"]
    assert min(grown["usrbio_written_bytes_total"], grown["usrbio_read_bytes_total"]) > 16 * MIB
