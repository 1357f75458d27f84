"""A folder includes only itself and folders in lower rows."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

ROWS = [
    ["base"],
    ["rpc", "proto", "server/rocks"],
    ["store_client"],
    ["readahead", "ec", "meta_client"],
    ["layout"],
    ["fuse", "usrbio", "server/meta", "server/store"],
    ["recovery"],
    ["cli"],
]
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}


def folder_of(path):
    return next((folder for folder in ROW_OF if path.startswith(folder + "/")), None)


def may_include(folder, header):
    other = folder_of(header)
    if other is None:
        return not header.startswith(("tests/", "examples/", "../"))
    return other == folder or ROW_OF[other] < ROW_OF[folder]


@pytest.mark.parametrize("folder", ROW_OF)
def test_includes_point_downwards(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc", ".c")]
    assert sources
    wrong = [f"{path.relative_to(ROOT)} includes {header}" for path in sources
             for header in re.findall(r'^#include "(.+?)"', path.read_text(), re.MULTILINE)
             if not may_include(folder, header)]
    assert not wrong
