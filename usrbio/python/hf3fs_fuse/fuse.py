"""Paths, by 3FS's convention that a mount point has two components."""

import os
import pathlib


def get_mount_point(p: str) -> str:
    return str(pathlib.Path(*pathlib.Path(os.path.realpath(p)).parts[:3]))
