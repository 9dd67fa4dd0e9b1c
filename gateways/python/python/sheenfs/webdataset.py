"""Importing this lets WebDataset, which does not go through fsspec, open `sheen:///` URLs.

The file system is that of `$SHEEN_CLUSTER`.
"""

from webdataset import gopen_schemes

from ._client import connect
from ._file import File

__all__: list[str] = []


def _open(url: str, mode: str = "rb", bufsize: int = 0, **_: object) -> File:
    file: File = connect().open("/" + url.removeprefix("sheen://").lstrip("/"), mode)
    return file


gopen_schemes["sheen"] = _open
