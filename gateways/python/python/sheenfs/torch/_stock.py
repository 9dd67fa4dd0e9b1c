"""The files that PyTorch's own `FileSystemWriter` puts in a checkpoint's folder."""

import contextlib
import re

from .._client import Client

# With `use_collectives=False` each rank has its own metadata. A save that dies between removing the old
# metadata and renaming the new leaves only the `.tmp`.
_METADATA = re.compile(r"(__\d+)?\.metadata(\.tmp)?")
_DATA = re.compile(r"__\d+_\d+\.distcp")


class StockFiles:
    """Those that the folder `path` holds now."""

    def __init__(self, client: Client, path: str) -> None:
        self._client = client
        try:
            names = client.listdir(path)
        except FileNotFoundError:
            names = []
        # `.metadata` comes last: without it, PyTorch would fall back on a rank's, which may be older.
        self.metadata = [
            f"{path}/{name}" for name in sorted(filter(_METADATA.fullmatch, names), reverse=True)
        ]
        self._data = [f"{path}/{name}" for name in filter(_DATA.fullmatch, names)]

    def is_committed(self) -> bool:
        return any(not path.endswith(".tmp") for path in self.metadata)

    def saved_before(self, time_ns: int) -> bool:
        return all(self._client.stat(path).st_mtime_ns < time_ns for path in self.metadata)

    def remove_metadata(self) -> None:
        self._remove(self.metadata)

    def remove_data(self) -> None:
        self._remove(self._data)

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self._client.remove(path)
