"""Loads safetensors files: a length, a JSON table of the tensors, then their bytes."""

from __future__ import annotations

import importlib
import json
import math
from typing import Any, Iterable

from ._ring import File, Path, Ring

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # As in the safetensors library.

# Each type's name in torch and numpy, and its size.
_TYPES = {
    "BOOL": ("bool", 1), "U8": ("uint8", 1), "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "U16": ("uint16", 2), "I16": ("int16", 2), "F16": ("float16", 2), "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4), "I32": ("int32", 4), "F32": ("float32", 4),
    "U64": ("uint64", 8), "I64": ("int64", 8), "F64": ("float64", 8), "C64": ("complex64", 8),
}


def load_safetensors(path: Path, framework: str = "torch",
                     names: Iterable[str] | None = None) -> dict[str, Any]:
    """Reads all of the file's tensors, or those in `names`, in one batch.

    `framework` is "torch" or "numpy". Raises ValueError if the file is malformed.
    """
    if framework not in ("torch", "numpy"):
        raise ValueError(f"framework must be 'torch' or 'numpy', not {framework!r}")
    library = importlib.import_module(framework)
    with File(path) as file, Ring(path) as ring:
        try:
            table = _read_table(file, ring)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{file.path!r} is not a valid safetensors file: {error!r}") from None
        wanted = {name: table[name] for name in (table if names is None else names)}
        tensors = {name: _empty(library, shape, kind) for name, (kind, shape, _) in wanted.items()}
        in_order = sorted(wanted, key=lambda name: wanted[name][2].start)
        counts = ring.read((file, wanted[name][2].start, tensors[name]) for name in in_order)
        if counts != [len(wanted[name][2]) for name in in_order]:
            raise ValueError(f"{file.path!r} was cut short while it was being read")
    return tensors


def _read_table(file: File, ring: Ring) -> dict[str, tuple[str, list[int], range]]:
    """Maps each tensor's name to its type, its shape and its place in the file."""
    prefix = bytearray(_LENGTH_BYTES)
    ring.read([(file, 0, prefix)])
    length = int.from_bytes(prefix, "little")
    start, size = _LENGTH_BYTES + length, file.size()
    if length > _MAX_HEADER_BYTES or start > size:
        raise ValueError(f"its header claims {length} bytes")
    header = bytearray(length)
    ring.read([(file, _LENGTH_BYTES, header)])

    table = {}
    for name, entry in dict(json.loads(header)).items():
        if name == "__metadata__":
            continue
        kind, item_bytes = _TYPES[entry["dtype"]]
        shape = list(entry["shape"])
        begin, end = entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in [*shape, begin, end]):
            raise ValueError(f"{name} has a bad shape or offset")
        if end - begin != math.prod(shape) * item_bytes or start + end > size:
            raise ValueError(f"the bytes of {name} do not match its shape, or lie past the end")
        table[name] = (kind, shape, range(start + begin, start + end))
    if sum(len(place) for _, _, place in table.values()) > size - start:
        raise ValueError("its tensors overlap")
    return table


def _empty(library: Any, shape: list[int], kind: str) -> Any:
    try:
        dtype = getattr(library, kind) if library.__name__ == "torch" else library.dtype(kind)
    except (AttributeError, TypeError):
        raise ValueError(f"{library.__name__} {library.__version__} has no {kind}") from None
    # A default device must not apply: the bytes land in this process's memory.
    options = {"device": "cpu"} if library.__name__ == "torch" else {}
    return library.empty(shape, dtype=dtype, **options)
