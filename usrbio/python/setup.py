"""Builds the Python packages from a RedFS source tree: pip install ./usrbio/python

The top of the tree links to this file, so that pip takes a git URL as it is.
"""

import os
import re
import tempfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup  # type: ignore

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["python/module.cc", "python/batch_ring.cc", "lib/connection.cc", "lib/hf3fs.cc",
           "lib/ring.cc"]
PACKAGES = ["redfs", "hf3fs_fuse", "hf3fs_py_usrbio"]

ParallelCompile().install()

# Building elsewhere leaves the source tree clean, and lets it be read-only.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        name="redfs",
        version=re.findall(r"\bversion: '(.+?)'", (ROOT / "meson.build").read_text())[0],
        description="Zero-copy reads and writes on a RedFS mount",
        license="MIT",
        python_requires=">=3.9",
        packages=PACKAGES,
        package_dir={"": os.path.relpath(ROOT / "usrbio/python")},
        package_data={package: ["py.typed", "*.pyi"] for package in PACKAGES},
        ext_modules=[Pybind11Extension(
            "redfs._native", [str(ROOT / "usrbio" / source) for source in SOURCES],
            include_dirs=[str(ROOT)], cxx_std=20)],
        options={"build": {"build_base": scratch}, "egg_info": {"egg_base": scratch}},
    )
