"""Names and attributes that one mount changes and another looks at."""

import errno
import os
import shutil
import stat
import struct
import time

from helpers import KIB, MIB, Job, errno_of, fails, gather, opened, read_to_end, same
from scenario import counter, holds, names, scenario, write


@scenario
def test_names_visible_at_once(t):
    """One mount creates, replaces or removes a name the other just looked at; it sees that."""
    for turn in range(4):
        actor, observer = t.mount(turn), t.mount(turn + 1)
        here, there = actor / "x", observer / "x"
        fails(errno.ENOENT, os.stat, there)
        same(names(observer), [], "empty listing")
        here.write_bytes(b"first")
        holds(there, b"first", "new file")
        same(names(observer), ["x"], "listing after create")
        os.unlink(here)
        fails(errno.ENOENT, os.stat, there)
        here.write_bytes(b"second")
        holds(there, b"second", "recreated file")
        os.unlink(here)
        with opened(there, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write(fd, b"third")
        holds(here, b"third", "file recreated by the other mount")
        os.unlink(here)
        os.makedirs(here / "sub")
        same(names(there / "sub"), [], "directory in place of a file")
        os.rename(here, actor / "y")
        fails(errno.ENOENT, os.open, there / "sub" / "lost", os.O_WRONLY | os.O_CREAT)
        for target in ("y", "y/sub"):
            os.symlink(target, here)
            same(os.readlink(there), target, "symlink")
            os.unlink(here)
        shutil.rmtree(actor / "y")


@scenario
def test_attributes_visible_at_once(t):
    """After chmod, utime, truncate, link or setxattr on one mount, the other's stat shows it."""
    (t.a / "f").write_bytes(bytes(10_000))
    for turn, mode in enumerate((0o600, 0o755, 0o640, 0o664)):
        here, there = t.mount(turn) / "f", t.mount(turn + 1) / "f"
        inode = os.stat(there).st_ino
        os.chmod(here, mode)
        same(os.stat(there).st_mode, stat.S_IFREG | mode, "mode")
        os.truncate(here, mode)
        same(os.stat(there).st_size, mode, "size")
        when = 1_600_000_000_123_456_789 + turn
        os.utime(here, ns=(when, when))
        same(os.stat(there).st_mtime_ns, when, "mtime")
        os.link(here, here.with_name("g"))
        same(os.stat(there).st_nlink, 2, "link count")
        same(os.stat(there.with_name("g")).st_ino, inode, "inode number of the new link")
        os.unlink(here.with_name("g"))
        same(os.stat(there).st_nlink, 1, "link count after unlink")
        fails(errno.ENODATA, os.getxattr, there, "user.etag")
        os.setxattr(here, "user.etag", b"\0v%d" % turn)
        same(os.getxattr(there, "user.etag"), b"\0v%d" % turn, "extended attribute")
        os.removexattr(here, "user.etag")
        fails(errno.ENODATA, os.getxattr, there, "user.etag")


@scenario
def test_copy_keeps_its_mtime(t):
    """cp -p sets times on a still open file; the flush at close does not overwrite them."""
    when = 1_500_000_000_987_654_321
    sizes = (1, 70_000, 5 * MIB)
    for size in sizes:
        with opened(t.a / f"{size}", os.O_WRONLY | os.O_CREAT, 0o600) as fd:
            write(fd, t.data(size))
            os.utime(fd, ns=(when, when))
            os.fchmod(fd, 0o444)
    time.sleep(1.2)  # leaves a delayed flush the time to do damage
    for size in sizes:
        for path in (t.b / f"{size}", t.a / f"{size}"):
            before = os.stat(path)
            same(before.st_mtime_ns, when, f"mtime of the {size}-byte file")
            same(before.st_mode, stat.S_IFREG | 0o444, "mode")
            holds(path, t.data(size), "contents")
            same(os.stat(path).st_ctime_ns, before.st_ctime_ns, "ctime after a read")
    os.chmod(t.a / "1", 0o644)
    (t.a / "1").write_bytes(b"x")
    assert abs(os.stat(t.b / "1").st_mtime - time.time()) < 60, "a later write did not set mtime"


@scenario
def test_open_file_outlives_its_name(t):
    """A file is deleted or replaced elsewhere while open; it stays usable and leaves no trace."""
    for how in ("unlink", "replace"):
        data = t.data(5 * MIB + 3, how)
        os.mkdir(t.b / how)
        (t.b / how / "f").write_bytes(data)
        with opened(t.a / how / "f", os.O_RDWR) as fd:
            if how == "replace":
                (t.b / how / "new").write_bytes(b"new")
                os.rename(t.b / how / "new", t.b / how / "f")
                holds(t.a / how / "f", b"new", "the replacement")
            os.unlink(t.b / how / "f")
            same(names(t.a / how), [], f"listing after {how}")
            os.rmdir(t.b / how)
            (t.b / f"{how}.other").write_bytes(bytes(len(data)))  # would reuse freed space
            time.sleep(0.3)  # leaves background deletion the time to do damage
            same(read_to_end(fd), data, f"first read after {how}")
            write(fd, b"tail", len(data))
            os.fsync(fd)
            info = os.fstat(fd)
            same((info.st_size, info.st_nlink), (len(data) + 4, 0), "size and link count")
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            same(read_to_end(fd), data + b"tail", f"read after {how} and a write")


@scenario
def test_creation_has_one_winner(t):
    """Ranks race on O_EXCL and mkdir: one wins; on plain O_CREAT all get the same file."""
    rounds = 40

    def claim(path, rank):
        with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write(fd, b"%d" % rank)

    def rank_main(rank, root, barrier):
        outcomes = []
        for n in range(rounds):
            barrier()
            file_errno = errno_of(claim, root / f"excl{n}", rank)
            barrier()
            outcomes.append((file_errno, errno_of(os.mkdir, root / f"dir{n}")))
            (root / f"dir{n}" / f"{rank}").touch()
            barrier()
            with opened(root / f"plain{n}", os.O_WRONLY | os.O_CREAT) as fd:
                write(fd, b"%d" % rank, rank)
        return outcomes

    for n, outcomes in enumerate(zip(*t.ranks(4, rank_main))):
        files, directories = zip(*outcomes)
        same(sorted(files), [0] + [errno.EEXIST] * 3, f"errnos of O_EXCL race {n}")
        same(sorted(directories), [0] + [errno.EEXIST] * 3, f"errnos of mkdir race {n}")
        holds(t.mount(n) / f"excl{n}", b"%d" % files.index(0), "the winner's file")
        same(names(t.mount(n) / f"dir{n}"), list("0123"), "files in the contested directory")
        holds(t.mount(n) / f"plain{n}", b"0123", "file that all ranks created")


@scenario
def test_replace_under_readers(t):
    """A compile cache is republished by rename; readers always get a whole, current version."""
    last, published = 150, counter()

    def version(number):
        return struct.pack("<I", number) + t.data(number * 7919 % 90_000, number)

    def publisher():
        for number in range(1, last + 1):
            root = t.mount(number // 10)
            (root / "tmp").write_bytes(version(number))
            os.rename(root / "tmp", root / "kernel")
            published.value = number

    def reader(root):
        number = 0
        while number < last:
            at_least = max(number, published.value)
            got = (root / "kernel").read_bytes()
            number = int.from_bytes(got[:4], "little")
            same(got, version(number), f"version {number}")
            assert number >= at_least, f"read version {number} after {at_least} was published"

    (t.a / "kernel").write_bytes(version(0))
    gather([Job(reader, t.a), Job(reader, t.b), Job(publisher)])
    same(names(t.b), ["kernel"], "listing")


@scenario
def test_readdir_under_churn(t):
    """A directory is listed while it changes; each untouched name appears exactly once."""
    stable = {f"{t.rng.getrandbits(64):016x}-{'sample' * 10}.jpg" for _ in range(1200)}
    os.mkdir(t.a / "d")
    for name in sorted(stable):
        os.close(os.open(t.a / "d" / name, os.O_WRONLY | os.O_CREAT, 0o644))

    def churn(root, scratch):
        scratch.append(f"{t.rng.getrandbits(64):016x}.tmp")
        os.close(os.open(root / "d" / scratch[-1], os.O_WRONLY | os.O_CREAT, 0o644))
        if len(scratch) > 20:
            os.unlink(root / "d" / scratch.pop(0))

    for lister, changer in ((t.a, t.a), (t.b, t.a), (t.a, t.b)):
        seen, scratch = [], []
        for entry in os.scandir(lister / "d"):
            seen.append(entry.name)
            if len(seen) % 15 == 0:
                churn(changer, scratch)
        same(len(seen) - len(set(seen)), 0, "names listed twice")
        same(len(stable - set(seen)), 0, "untouched names not listed")
        for name in scratch:
            os.unlink(changer / "d" / name)
    for entry in os.scandir(t.b / "d"):  # deleting while listing, in one pass
        os.unlink(entry.path)
    same(len(names(t.a / "d")), 0, "names left after deleting all that were listed")
    os.rmdir(t.a / "d")


@scenario
def test_errors_and_odd_names(t):
    """Programs branch on errno and use any bytes in names; both behave as on ext4."""
    odd = ["x" * 255, "名" * 85, os.fsdecode(b"\xff\xfe"), "a b\n\\:*", "Case", "case", "..."]
    for name in odd:
        (t.a / name).write_bytes(os.fsencode(name))
    same(names(t.b), sorted(odd), "listing")
    for name in odd:
        holds(t.b / name, os.fsencode(name), f"file {name!a:.20}")
    os.makedirs(t.a / "full" / "sub")
    os.mkdir(t.a / "empty")
    os.symlink("loop", t.a / "loop")
    file, full, empty = t.b / "case", t.b / "full", t.b / "empty"
    fails(errno.ENAMETOOLONG, os.mkdir, t.b / ("x" * 256))
    fails(errno.ENAMETOOLONG, os.rename, file, t.b / ("x" * 256))
    fails(errno.EEXIST, os.mkdir, file)
    fails(errno.EEXIST, os.link, file, t.b / "Case")
    fails(errno.EEXIST, os.open, t.b / "loop", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    fails(errno.ELOOP, os.stat, t.b / "loop")
    fails(errno.ENOENT, os.rename, t.b / "missing", file)
    fails(errno.ENOTDIR, os.rename, empty, file)
    fails(errno.EISDIR, os.rename, file, empty)
    fails(errno.ENOTEMPTY, os.rmdir, full)
    fails(errno.ENOTEMPTY, os.rename, empty, full)
    fails(errno.EINVAL, os.rename, full, full / "sub" / "inside")
    os.rename(full, empty)
    same(names(empty), ["sub"], "directory renamed over an empty one")
    os.link(file, t.b / "twin")
    os.rename(file, t.b / "twin")  # two links to one file: both must stay
    holds(file, b"case", "source of a rename onto its own link")
    os.rename(t.b / "loop", t.b / "twin")
    same(os.stat(t.a / "case").st_nlink, 1, "link count after the other link was replaced")


@scenario
def test_sizes_that_tools_read(t):
    """Loaders check free space, du sums st_blocks, Python buffers by st_blksize; all are sane."""
    space = os.statvfs(t.b)
    assert 0 < space.f_bavail <= space.f_bfree <= space.f_blocks, f"block counts in {space}"
    assert space.f_bavail * space.f_frsize >= 16 * MIB, f"free space in {space}"
    same(space.f_namemax, 255, "longest name")
    (t.a / "f").write_bytes(t.data(8 * MIB))
    os.symlink("some/target", t.a / "link")
    for root in (t.a, t.b):
        info = os.stat(root / "f")
        assert 8 * MIB <= info.st_blocks * 512 <= 16 * MIB, f"8 MiB in {info.st_blocks} blocks"
        assert info.st_blksize in [4 * KIB << n for n in range(11)], f"st_blksize {info.st_blksize}"
        same(os.lstat(root / "link").st_size, len("some/target"), "size of a symlink")
        listed = {e.name: (e.inode(), e.is_symlink()) for e in os.scandir(root)}
        want = {"f": (info.st_ino, False), "link": (os.lstat(root / "link").st_ino, True)}
        same(listed, want, "inode numbers and types from readdir")
