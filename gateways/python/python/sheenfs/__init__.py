"""The native client of the Sheen parallel file system. It needs neither FUSE nor io_uring.

client = sheenfs.connect("client.toml")
with client.open("/data/weights.bin", "rb") as file:
    file.readinto(array)
"""

from ._client import Client, connect
from ._file import File
from ._values import Layout, Range

__all__ = ["Client", "File", "Layout", "Range", "connect"]
