"""Runs the linters and the tests. A failure does not stop the stages that follow."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import tidy

ROOT = Path(__file__).resolve().parents[1]
JOBS = int(os.environ.get("JOBS", "1"))
TEST_JOBS = min(JOBS + 1, 8)  # Tests mostly wait.
BUILD_FLAGS = {"build": "--tests", "build-sanitize": "--sanitize"}
BUILD_LOCKS = {folder: threading.Lock() for folder in BUILD_FLAGS}
BUILT: dict[str, bool] = {}
LAYER_TEST = "tests/test_layers.py"


@dataclass(frozen=True)
class Count:
    """Test cases. A linter or a build is none, but counts as one failure if it fails."""

    passed: int = 0
    failed: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.passed + other.passed, self.failed + other.failed)

    def __str__(self) -> str:
        return f"{self.passed} passed, {self.failed} failed"


def run(*command: str | Path, **environment: str) -> bool:
    return subprocess.run(command, env=os.environ | environment).returncode == 0


def sources(suffixes: set[str], interpreter: bytes | None = None) -> list[Path]:
    """The project's files that have one of the suffixes, or the interpreter in their #! line."""
    def is_script(path: Path) -> bool:
        with path.open("rb") as file:
            line = file.readline(100)
        return interpreter is not None and line.startswith(b"#!") and interpreter in line

    folders = [path for path in Path().iterdir()
               if path.is_dir() and not path.name.startswith(("build", "."))]
    files = [path for folder in [*folders, Path(".ci")] for path in folder.rglob("*")
             if path.is_file()]
    return sorted(path for path in files if path.suffix in suffixes or is_script(path))


def build(folder: str) -> bool:
    with BUILD_LOCKS[folder]:
        if folder not in BUILT:
            BUILT[folder] = run("scripts/build", BUILD_FLAGS[folder])
        return BUILT[folder]


def pytest(*arguments: str, program: Sequence[str] = ("-m", "pytest"), **environment: str) -> Count:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        succeeded = run(sys.executable, *program, "-q", "--durations=5",
                        f"--junitxml={report}", *arguments, **environment)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = [{child.tag for child in case} for case in cases]
    failed = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
    passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes)
    return Count(passed, max(failed, not succeeded))


def count_catch2(output: str, succeeded: bool) -> Count:
    """Reads a test program's summary. A crash, or a leak found at exit, counts as a failure."""
    if everything := re.search(r"^All tests passed .* in (\d+) test case", output, re.MULTILINE):
        return Count(int(everything[1]), int(not succeeded))
    summary = "".join(re.findall(r"^test cases:.*", output, re.MULTILINE)[-1:])
    numbers = {word: int(number) for number, word in re.findall(r"(\d+) (passed|failed)", summary)}
    return Count(numbers.get("passed", 0), max(numbers.get("failed", 0), int(not succeeded)))


def check_style() -> Count:
    python = sources({".py"}, b"python")
    results = [
        run("clang-format-19", "--dry-run", "--Werror", *sources({".c", ".cc", ".h"})),
        run("shellcheck", "--external-sources", *sources({".sh"}, b"sh")),
        run(sys.executable, "-m", "flake8", *python),
        run(sys.executable, "-m", "mypy", *(path for path in python if path.parts[0] != "tests")),
    ]
    return Count(failed=results.count(False)) + pytest(LAYER_TEST)


def check_tidy() -> Count:
    clean = build("build-sanitize") and tidy.check(ROOT, ROOT / "build-sanitize", JOBS)
    return Count(failed=int(not clean))


def run_programs(folder: str) -> Count:
    if not build(folder):
        return Count(failed=1)
    log = Path(folder) / "meson-logs" / "testlog.json"
    log.unlink(missing_ok=True)
    succeeded = run("meson", "test", "-C", folder, "--no-rebuild", "--print-errorlogs",
                    f"--num-processes={TEST_JOBS}",
                    UBSAN_OPTIONS="halt_on_error=1:print_stacktrace=1")
    tests = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    count = sum((count_catch2(test["stdout"], test["result"] == "OK") for test in tests), Count())
    return Count(count.passed, max(count.failed, int(not succeeded)))


def run_on_mounts(folder: str) -> Count:
    if not build(folder):
        return Count(failed=1)
    return pytest("tests", f"--ignore={LAYER_TEST}", f"--numprocesses={TEST_JOBS}",
                  "--dist=loadfile", REDFS_BUILD=folder)


def run_in_guest() -> Count:
    if not build("build"):
        return Count(failed=1)
    files = sorted(map(str, Path("tests/mount").glob("guest_*.py")))
    return pytest(*files, program=["tests/mount/guest.py"], REDFS_BUILD="build")


STAGES: dict[str, tuple[str, Callable[[], Count]]] = {
    "style": ("clang-format, shellcheck, flake8, mypy and the folders' order", check_style),
    "unit": ("the C++ tests", lambda: run_programs("build")),
    "mount": ("the tests on real clusters and mounts", lambda: run_on_mounts("build")),
    "guest": ("RDMA and Linux 6.1, in an emulated machine", run_in_guest),
    "sanitize-unit": ("unit, with ASan and UBSan", lambda: run_programs("build-sanitize")),
    "sanitize-mount": ("mount, with ASan and UBSan", lambda: run_on_mounts("build-sanitize")),
    "tidy": ("clang-tidy", check_tidy),
}


def main() -> int:
    listing = "".join(f"\n  {name:<16}{text}" for name, (text, _) in STAGES.items())
    parser = argparse.ArgumentParser(prog="scripts/test", description=__doc__,
                                     epilog=f"stages:{listing}",
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="run only these")
    parser.add_argument("--full", action="store_true", help="add the long and the large tests")
    arguments = parser.parse_args()
    for name in set(arguments.stages) - set(STAGES):
        parser.error(f"no stage is called {name}; the stages are:{listing}")
    if arguments.full:
        os.environ["REDFS_FULL"] = "1"

    os.chdir(ROOT)
    names = arguments.stages or list(STAGES)
    # What only computes fills the time in which tests wait.
    background = ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,))
    actions = {name: action for name, (_, action) in STAGES.items()}
    if {"unit", "mount", "guest"} & set(names):
        build("build")
    if any(name.startswith("sanitize") for name in names):
        background.submit(build, "build-sanitize")
    if "tidy" in names:
        actions["tidy"] = background.submit(check_tidy).result

    total = Count()
    summary = []
    for name in names:
        print(f"\n== {name}: {STAGES[name][0]}", flush=True)
        start = time.monotonic()
        count = actions[name]()
        total += count
        outcome = "FAILED" if count.failed else "ok"
        summary.append(f"{name:<16}{outcome:<8}{count.passed + count.failed:>5} results"
                       f"{time.monotonic() - start:>6.0f} s")
    print("", *summary, total, sep="\n")
    return 1 if total.failed else 0


if __name__ == "__main__":
    sys.exit(main())
