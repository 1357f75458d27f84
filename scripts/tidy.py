"""Runs clang-tidy on every unit of a finished unity build, except those known to be clean.

A unit is known to be clean if it passed before with the same linter, settings, flags and
contents, those of its headers included.
"""

import functools
import hashlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = "clang-tidy-19"


@functools.cache
def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _inputs_by_object(build: Path) -> dict[str, list[Path]]:
    inputs: dict[str, list[Path]] = {}
    current: list[Path] = []
    for line in subprocess.check_output(["ninja", "-t", "deps"], cwd=build, text=True).splitlines():
        if line.startswith(" "):
            current.append(build / line.strip())
        elif line:
            current = inputs.setdefault(line.split(": #deps")[0], [])
    return inputs


def check(root: Path, build: Path, jobs: int) -> bool:
    """Prints the findings, and returns whether there were none."""
    cache = root / ".cache" / "tidy"
    cache.mkdir(parents=True, exist_ok=True)
    linter = subprocess.check_output([CLANG_TIDY, "--version"], text=True)
    inputs = _inputs_by_object(build)

    def check_one(entry: dict[str, str]) -> bool:
        files = [root / ".clang-tidy", *inputs[entry["output"]]]
        facts = [linter, entry["command"], *map(_digest, files)]
        stamp = cache / hashlib.sha256("\n".join(facts).encode()).hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run([CLANG_TIDY, "-p", str(build), "--quiet", entry["file"]],
                                cwd=build, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    entries = json.loads((build / "compile_commands.json").read_text())
    units = [entry for entry in entries if entry["output"] in inputs]
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(check_one, units))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return bool(results) and all(results)
