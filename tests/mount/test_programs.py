"""Real programs on a mount: cp, git and a compiler."""

from pathlib import Path

import pytest

from cluster import ROOT, run

GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]


def listing(tree):
    """Each name's type, mode, mtime and link target. Owners are left out: only root keeps them."""
    return sorted(run("find", tree, "-printf", r"%P %y %m %T@ %l\n").stdout.splitlines())


@pytest.mark.parametrize("tree", ["/usr/include/rocksdb",
                                  pytest.param("/usr/include", marks=pytest.mark.full)])
def test_a_copied_tree_is_identical_after_a_remount(shared_mount, folder, tree):
    run("cp", "-a", tree, folder / "copy")
    shared_mount.remount()
    run("diff", "-r", "--no-dereference", tree, folder / "copy")
    assert listing(folder / "copy") == listing(Path(tree))
    run("rm", "-r", folder / "copy")
    assert not list(folder.iterdir())


def test_clone_compile_and_run(shared_mount, folder, scratch):
    run("cp", "-r", ROOT / "base", ROOT / "fuse", scratch)
    (scratch / "main.c").write_text('#include <stdio.h>\nint main(void) { puts("built here"); }\n')
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*GIT, "-C", scratch, *command)

    clone = folder / "clone"
    run(*GIT, "clone", "--no-local", scratch, clone)
    run("cc", "-c", clone / "main.c", "-o", clone / "main.o")
    run("cc", clone / "main.o", "-o", clone / "main")
    assert run(clone / "main").stdout == "built here\n"
    for command in (["add", "."], ["commit", "-m", "Build"], ["gc"]):
        run(*GIT, "-C", clone, *command)

    shared_mount.remount()
    run(*GIT, "-C", clone, "fsck", "--strict")
    assert run(*GIT, "-C", clone, "status", "--porcelain").stdout == ""
    assert run(clone / "main").stdout == "built here\n"
