"""Fast reads and writes on a RedFS mount, through rings shared with its daemon.

    with redfs.Ring("/mnt/redfs") as ring:
        images = ring.read_files(paths)

    with redfs.open("/mnt/redfs/model.pt", "wb") as file:
        torch.save(model.state_dict(), file)

Failures raise OSError; for a path that is not on RedFS, its subclass NotRedFSError.
"""

from ._ring import File, NotRedFSError, Ring, is_redfs, read_files, read_ranges
from ._safetensors import load_safetensors
from ._stream import open

__all__ = ["File", "NotRedFSError", "Ring", "is_redfs", "load_safetensors", "open", "read_files",
           "read_ranges"]
