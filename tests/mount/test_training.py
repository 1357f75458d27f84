"""Checkpoints, models and datasets, saved on one mount and loaded on another."""

import errno
import fcntl
import mmap
import os

from helpers import KIB, MIB, TIB, Job, fails, gather, opened, read_to_end, same
from scenario import holds, names, scenario, write


@scenario
def test_torch_save_overwrite(t):
    """torch.save rewrites one name, no fsync or rename; each load gets the newest bytes."""
    for step, size in enumerate([3 * MIB + 17, 3 * MIB + 17, 70001, 70001, 9 * MIB + 1, 0, 4097]):
        data = t.data(size, step)
        with opened(t.a / "last.pt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            done = 0
            while done < size:
                piece = data[done:done + t.rng.choice([30, 64, 8191, 300 * KIB, 2 * MIB])]
                write(fd, piece)
                done += len(piece)
        holds(t.b / "last.pt", data, f"save {step} on B")
        holds(t.a / "last.pt", data, f"save {step} on A")


@scenario
def test_safetensors_save_load(t):
    """safetensors sizes a file, fills it, renames it before close; mapped loads are exact."""
    for step, size in enumerate([5 * MIB + 88, 9 * MIB + 8, 2 * MIB + 808]):
        data = t.data(size, step)
        with opened(t.a / ".tmp", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) as fd:
            os.ftruncate(fd, size)
            write(fd, data[:8])
            for at in range(8, size, MIB):
                write(fd, data[at:at + MIB])
            os.rename(t.a / ".tmp", t.a / "model.safetensors")
        same(names(t.b), ["model.safetensors"], "listing on B")

        def load(fd, worker):
            offsets = list(range(0, size, 200_000))
            t.random(step, worker).shuffle(offsets)
            with mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as view:
                same(len(view), size, f"save {step}: mapped size")
                for at in offsets:
                    same(view[at:at + 200_000], data[at:at + 200_000], f"tensor at {at}")
                view[:8] = b"private!"

        with opened(t.b / "model.safetensors") as fd:
            gather([Job(load, fd, worker) for worker in range(3)])
        holds(t.b / "model.safetensors", data, "after stores to private mappings")


@scenario
def test_distributed_checkpoint(t):
    """Ranks write shards; rank 0 renames .metadata, then the directory; all ranks load it all."""

    def shard(step, rank):
        return t.data(300 * KIB * (rank + 1) + step, step, rank)

    def rank_main(rank, root, barrier):
        for step in range(4):
            staging, final = root / "run" / "tmp-checkpoint", root / "run" / f"checkpoint-{step}"
            fails(errno.ENOENT, os.stat, final)
            os.makedirs(staging, exist_ok=True)
            with opened(staging / f"__{rank}_0.distcp", os.O_WRONLY | os.O_CREAT) as fd:
                write(fd, shard(step, rank))
                os.fsync(fd)
            barrier()
            same(len(names(staging)), 4, "shards listed before the rename")
            assert staging.is_dir(), "the staging directory is gone before the rename"
            barrier()
            if rank == 0:
                (staging / ".metadata.tmp").write_bytes(b"step %d" % step)
                os.rename(staging / ".metadata.tmp", staging / ".metadata")
                os.rename(staging, final)
                with opened(final, os.O_RDONLY | os.O_DIRECTORY) as fd:
                    os.fsync(fd)
            barrier()
            fails(errno.ENOENT, os.stat, staging)
            same(names(final), [".metadata"] + [f"__{r}_0.distcp" for r in range(4)], "listing")
            holds(final / ".metadata", b"step %d" % step, ".metadata")
            for other in range(4):
                holds(final / f"__{other}_0.distcp", shard(step, other), f"shard {other}")
            barrier()

    t.ranks(4, rank_main)


@scenario
def test_hub_cache_download(t):
    """Ranks fetch a model into one cache (flock, resume, rename, symlink); one does the work."""
    for name in ("blobs", "snapshots", "locks"):
        os.mkdir(t.a / name)

    def rank_main(rank, root, barrier):
        fetched = []
        for index in range(6):
            data = t.data(700_000 + index, index)
            blob, pointer = root / "blobs" / f"{index}", root / "snapshots" / f"{index}.bin"
            partial = blob.with_suffix(".incomplete")
            if rank == index % 4:
                partial.write_bytes(data[:123_456])
            fails(errno.ENOENT, os.lstat, pointer)
            barrier()
            with opened(root / "locks" / f"{index}", os.O_RDWR | os.O_CREAT | os.O_TRUNC) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not pointer.exists():
                    with open(partial, "ab") as out:
                        out.write(data[out.tell():])
                    os.rename(partial, blob)
                    os.symlink(f"../blobs/{index}", pointer)
                    fetched.append(index)
                fcntl.flock(lock, fcntl.LOCK_UN)
            same(os.readlink(pointer), f"../blobs/{index}", "link target")
            holds(pointer, data, f"file {index} on rank {rank}")
        return fetched

    same(sorted(sum(t.ranks(4, rank_main), [])), list(range(6)), "files fetched")


@scenario
def test_lmdb_shared_mapping(t):
    """LMDB's processes share a writable mapping and see pwrite through a read-only one."""
    lock_file, data_file = bytearray(8 * KIB), bytearray(t.data(MIB, "base"))
    (t.a / "data.mdb").write_bytes(data_file)

    def take_reader_slot(slot):
        with opened(t.a / "lock.mdb", os.O_RDWR) as fd, mmap.mmap(fd, 0) as view:
            view[slot * 64:slot * 64 + 64] = t.data(64, slot)

    with opened(t.a / "lock.mdb", os.O_RDWR | os.O_CREAT) as lock_fd:
        os.ftruncate(lock_fd, len(lock_file))
        with mmap.mmap(lock_fd, 0) as view:
            same(view[:], lock_file, "new lock file")
            gather([Job(take_reader_slot, slot) for slot in (1, 2, 100)])
            for slot in (1, 2, 100):
                lock_file[slot * 64:slot * 64 + 64] = t.data(64, slot)
            same(view[:], lock_file, "slots stored by other processes")
            view[:4] = lock_file[:4] = b"lmdb"
            same(read_to_end(lock_fd), lock_file, "read of a page that is dirty in a mapping")
    with opened(t.a / "data.mdb", os.O_RDWR | os.O_DSYNC) as fd:
        with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as view:
            for commit in range(8):
                at, page = t.rng.randrange(256) * 4096, t.data(4096, "page", commit)
                write(fd, page, at)
                data_file[at:at + 4096] = page
                same(view[:], data_file, f"mapping after commit {commit}")
    holds(t.b / "lock.mdb", lock_file, "lock file on B")
    holds(t.b / "data.mdb", data_file, "data file on B")


@scenario
def test_kv_cache_sparse_file(t):
    """A KV cache sizes a file to 1 TiB and writes scattered pages; the rest reads as zeros."""
    page = 72 * KIB
    offsets = [t.rng.randrange(i * (TIB // 48) + 2 * page, (i + 1) * (TIB // 48) - 3 * page)
               for i in range(1, 47)]
    offsets += [(1 << 31) - 4096, (1 << 32) - 4096, TIB - page]
    t.rng.shuffle(offsets)
    with opened(t.a / "kv.bin", os.O_RDWR | os.O_CREAT) as fd:
        os.ftruncate(fd, TIB)
        for at in offsets:
            write(fd, t.data(page, at), at)
        same(os.fstat(fd).st_size, TIB, "size while open")
    with opened(t.b / "kv.bin") as fd:
        info = os.fstat(fd)
        same(info.st_size, TIB, "size on B")
        assert 0 < info.st_blocks * 512 < 1 << 30, f"3.5 MB of data in {info.st_blocks} blocks"
        for at in offsets:
            want = bytes(5000) + t.data(page, at) + bytes(min(5000, TIB - at - page))
            same(os.pread(fd, page + 10_000, at - 5000), want, f"page at {at} with its margins")
    os.truncate(t.b / "kv.bin", 1 << 32)
    os.truncate(t.b / "kv.bin", TIB)
    with opened(t.a / "kv.bin") as fd:
        for at in offsets:
            want = t.data(page, at)[: max(0, (1 << 32) - at)].ljust(page, b"\0")
            same(os.pread(fd, page, at), want, f"page at {at} after shrinking and growing")


@scenario
def test_hdf5_update_in_place(t):
    """h5py seeks back, patches headers and rereads before close; reopening keeps the rest."""
    model = bytearray()
    for turn in range(4):
        path = t.mount(turn) / "data.h5"
        with opened(path, os.O_WRONLY | os.O_CREAT) as fd, opened(path) as reader:
            same(read_to_end(reader), model, f"contents at open {turn}")
            for _ in range(12):
                body = (len(model) + t.rng.choice([0, 0, 2048]), t.rng.randrange(1, 200 * KIB))
                for at, size in (body, (t.rng.randrange(body[0] + 1), 328), (0, 96)):
                    data = t.rng.randbytes(size)
                    write(fd, data, at)
                    model.extend(bytes(max(0, at - len(model))))
                    model[at:at + size] = data
                    same(os.pread(reader, size, at), data, f"unflushed write at {at}")
            holds(path, model, "while the writer is open")
    holds(t.a / "data.h5", model, "at the end")
