"""Owners, modes, ACLs and the setuid rules, as other users meet them."""

import errno
import os
import stat
import struct

import pytest

from cluster import run
from helpers import as_user, errno_of, fallocate, needs_root, opened

pytestmark = needs_root

ALICE, BOB, STAFF = 60001, 60002, 60003
CAPABILITY = struct.pack("<5I", 0x02000000, 1 << 13, 0, 0, 0)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def make(path, mode, uid=0, gid=0):
    path.write_text("contents")
    os.chown(path, uid, gid)
    path.chmod(mode)
    return path


def test_modes_are_enforced(folder):
    path = make(folder / "f", 0o640, ALICE, STAFF)
    assert as_user(ALICE, path.read_text) == "contents"
    assert as_user(BOB, errno_of, path.read_text) == errno.EACCES
    assert as_user(BOB, path.read_text, groups=[STAFF]) == "contents"
    assert as_user(BOB, errno_of, path.write_text, "x", groups=[STAFF]) == errno.EACCES
    assert as_user(BOB, errno_of, path.chmod, 0o777) == errno.EPERM
    assert as_user(ALICE, errno_of, os.chown, path, BOB, -1) == errno.EPERM
    assert as_user(ALICE, errno_of, path.unlink) == errno.EACCES


def test_sticky_and_setgid_directories(folder):
    os.chown(folder, 0, STAFF)
    folder.chmod(0o3777)
    as_user(ALICE, lambda: (os.umask(0o027), (folder / "f").touch(), (folder / "d").mkdir()))
    info = os.stat(folder / "f")
    assert (info.st_uid, info.st_gid, mode_of(folder / "f")) == (ALICE, STAFF, 0o640)
    assert mode_of(folder / "d") == 0o2750
    assert as_user(BOB, errno_of, os.unlink, folder / "f") == errno.EPERM
    assert as_user(ALICE, errno_of, os.unlink, folder / "f") == 0


def test_acls_are_enforced_and_inherited(folder):
    run("setfacl", "-d", "-m", f"u:{ALICE}:rw,o::-", folder)
    path = folder / "f"
    path.write_text("contents")
    assert mode_of(path) == 0o660  # The default ACL takes the place of the umask.
    assert as_user(ALICE, errno_of, path.write_text, "x") == 0
    assert as_user(BOB, errno_of, path.read_text) == errno.EACCES
    path.chmod(0o640)
    assert as_user(ALICE, errno_of, path.write_text, "x") == errno.EACCES


def test_an_acl_from_outside_the_group_clears_setgid(folder):
    for groups, kept in (([], 0), ([STAFF], stat.S_ISGID)):
        path = make(folder / f"f{kept}", 0o2755, ALICE, STAFF)
        as_user(ALICE, lambda: run("setfacl", "-m", f"u:{BOB}:r", path).stdout, groups=groups)
        assert mode_of(path) == 0o755 | kept


CHANGES = {
    "direct write": (os.O_WRONLY, lambda fd: os.write(fd, b"x")),
    "cached write": (os.O_RDWR, lambda fd: os.write(fd, b"x")),
    "truncate": (os.O_WRONLY, lambda fd: os.ftruncate(fd, 1)),
    "truncate at open": (os.O_WRONLY | os.O_TRUNC, lambda fd: None),
    "fallocate": (os.O_WRONLY, lambda fd: fallocate(fd, 0, 0, 100)),
}


@pytest.mark.parametrize("how", CHANGES)
def test_changing_a_program_takes_its_privileges(folder, how):
    def change():
        flags, action = CHANGES[how]
        with opened(path, flags) as fd:
            action(fd)

    path = make(folder / "f", 0o777)
    os.setxattr(path, "security.capability", CAPABILITY)
    change()
    assert os.listxattr(path) == []
    path.chmod(0o6777)
    change()
    assert mode_of(path) == 0o6777
    as_user(ALICE, change)
    assert mode_of(path) == 0o777


def test_capabilities_set_between_writes_are_removed(folder):
    with opened(folder / "f", os.O_WRONLY | os.O_CREAT, 0o755) as fd:
        for _ in range(2):
            os.setxattr(fd, "security.capability", CAPABILITY)
            os.write(fd, b"x")
            assert os.listxattr(fd) == []


def test_chown_clears_setuid(folder):
    path = make(folder / "f", 0o6755)
    as_user(ALICE, errno_of, os.chown, path, -1, -1)
    assert mode_of(path) == 0o6755
    os.chown(path, ALICE, -1)
    assert mode_of(path) == 0o755


def test_trusted_xattrs_are_hidden(folder):
    os.setxattr(folder, "trusted.secret", b"x")
    assert os.listxattr(folder) == ["trusted.secret"]
    assert as_user(ALICE, os.listxattr, folder) == []
