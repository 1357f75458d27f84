"""meson install, pip install, manual pages and completion. See also packaging/try-debs."""

import os
import re
import shlex
import sys

import pytest

from cluster import BUILD, ROOT, redfs, run
from rings import install_for


def subcommands(*words):
    listing = redfs(*words, "--help").stdout.partition("Subcommands:\n")[2].partition("\n\n")[0]
    return re.findall(r"^  (\w\S*)", listing, re.MULTILINE)


def test_meson_installs_a_working_program_and_its_files(scratch):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", scratch)
    prefix = scratch / "usr/local"
    assert run(prefix / "bin/redfs", "--version").stdout == redfs("--version").stdout
    for helper in ("mount.redfuse", "mount.fuse.redfuse"):
        assert os.readlink(scratch / "sbin" / helper) == "/usr/local/bin/redfs"
    unit = (prefix / "lib/systemd/system/redfs-store.service").read_text()
    assert "ExecStart=/usr/local/bin/redfs store /etc/redfs/store.toml\n" in unit
    assert {"redfs.8", "mount.redfuse.8", "redfs.h", "libredfs.so.1", "redfs.pc", "alerts.yml",
            "dashboard.json", "deploy.md"} <= {path.name for path in prefix.rglob("*")}


def test_the_manual_has_every_subcommand_and_option():
    def render(page):
        result = run("man", "--warnings", "-l", "-", input=redfs("generate", page).stdout,
                     env=os.environ | {"MANWIDTH": "200", "LC_ALL": "C.UTF-8"})
        assert result.stderr == ""
        return result.stdout

    manual = render("redfs.8")
    assert {"up", "top", "join"} <= set(subcommands())
    for name in subcommands():
        for words in [(name, inner) for inner in subcommands(name)] or [(name,)]:
            section = manual.partition(f"\n   redfs {' '.join(words)}\n")[2]
            options = set(re.findall(r"--[a-z-]+", redfs(*words, "--help").stdout)) - {"--help"}
            assert section and all(option in section for option in options), words
    assert "io_timeout" in render("mount.redfuse.8")


@pytest.mark.parametrize("line, words", [
    ("redfs to", ["top"]),
    ("redfs join ''", ["meta", "store"]),
    ("redfs join store --d", ["--domain"]),
    ("redfs bench /mnt --through ''", ["fuse", "ring"]),
    ("redfs status --keyfile ''", []),
    ("redfs down store --f", ["--force"]),
])
def test_completion(line, words):
    script = redfs("generate", "completion").stdout + f"""
        COMP_WORDS=({line}) COMP_CWORD={len(shlex.split(line)) - 1}
        _redfs; echo "${{COMPREPLY[@]}}" """
    assert run("bash", "-c", script).stdout.split() == words


@pytest.mark.full
def test_pip_installs_from_a_git_url(scratch):
    source = scratch / "source"
    source.mkdir()
    run("cp", "-a", *(ROOT / name for name in ("meson.build", "setup.py", "setup.cfg",
                                               "pyproject.toml", "usrbio")), source)
    for command in ("init", "add .", "-c user.name=test -c user.email=a@localhost commit -m all"):
        run("git", *command.split(), cwd=source)
    install_for(sys.executable, scratch / "site", os.environ, f"git+{source.as_uri()}")
    found = run(sys.executable, "-c", "import redfs; print(redfs.Ring.__name__, redfs.__file__)",
                env=os.environ | {"PYTHONPATH": str(scratch / "site")}, cwd=scratch).stdout
    assert found.startswith(f"Ring {scratch}/site/")
