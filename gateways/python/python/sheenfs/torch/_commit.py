"""The folders of a checkpoint, and how one appears whole.

    PATH/index            names the data folder, and says where each tensor is
    PATH/data-ID/RANK     a rank's bytes

A save writes a new data folder, with its index inside, and commits by renaming that to `PATH/index`. If PATH
is new, all this happens in a hidden sibling, which is then renamed. IDs sort by time.

A save removes what older ones left. It first makes sure that they cannot commit any more: it takes away the
index that a save makes, empty, at its start, or the name of the sibling.

PyTorch's own writer and reader know nothing of `index`, so a folder that holds PyTorch's metadata holds
PyTorch's checkpoint, and its `index` is void. A save over one therefore commits by removing that metadata, once
`index` is in place. The exception is an index without the trailer, whose writer left PyTorch's files where they
were. Only the times can tell which of those two checkpoints is the newer.
"""

import contextlib
import errno
import posixpath
import re
import secrets
import time

from .._client import Client, remove_tree
from .._file import File
from ._stock import StockFiles

_ID = "[0-9a-f]{24}"
# An index starts with this line, and one with the name of the data folder.
_MAGIC = b"sheen checkpoint 1\n"
# It follows the pickle, and says that the save removes PyTorch's metadata.
_TRAILER = b"\nexclusive\n"


def data_folder(index: File) -> str:
    if (magic := index.readline(len(_MAGIC))) != _MAGIC:
        newer = magic.startswith(_MAGIC[:-2])
        raise ValueError(
            f"{index.name!r} is {'of a newer format' if newer else 'not the index of a checkpoint'}"
        )
    return index.readline().decode().strip()


def is_void(index: File, folder: str, stock: StockFiles) -> bool:
    """Whether the checkpoint beside `index`, which names `folder`, is PyTorch's. The position stays."""
    if not stock.metadata:
        return False
    end = bytearray(len(_TRAILER))
    index.read_ranges_into([max(index.size - len(end), 0)], [end])
    if end == _TRAILER or not (found := re.fullmatch(f"data-({_ID})", folder)):
        return True
    # A copy of the folder has new mtimes in any order, but keeps the time in the ID.
    began_ns = int(found[1][:16], 16)
    return not stock.saved_before(min(began_ns, index.stat().st_mtime_ns))


class Save:
    """One save to `path`, on the coordinator."""

    def __init__(self, client: Client, path: str, overwrite: bool) -> None:
        self._client, self._path = client, path
        self._replaced = self._current() if client.exists(f"{path}/index") else None
        self._stock = StockFiles(client, path)
        if (self._replaced or self._stock.is_committed()) and not overwrite:
            raise FileExistsError(errno.EEXIST, "there is a checkpoint already", path)
        self._id = f"{time.time_ns():016x}{secrets.token_hex(4)}"
        self._parent, name = posixpath.split(path)
        self._sibling = f".{name}.saving-"
        self._home = path if client.exists(path) else posixpath.join(self._parent, self._sibling + self._id)
        self.name = f"data-{self._id}"
        self.folder = posixpath.join(self._home, self.name)
        client.makedirs(self.folder)
        client.open(f"{self.folder}/index", "xb").close()

    def _current(self) -> str:
        with self._client.open(f"{self._path}/index", "rb") as index:
            return data_folder(index)

    def commit(self, contents: bytes) -> None:
        with self._client.open(f"{self.folder}/index", "r+b") as file:
            file.write(_MAGIC + f"{self.name}\n".encode() + contents + _TRAILER)
        if self._home != self._path:
            self._client.rename(f"{self.folder}/index", f"{self._home}/index")
            try:
                return self._client.rename(self._home, self._path)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
            # Somebody has made PATH meanwhile. Whoever removes the sibling takes the folder's name first.
            self._client.rename(f"{self._home}/index", f"{self.folder}/index")
            self._client.rename(self.folder, f"{self._path}/{self.name}")
            remove_tree(self._client, self._home)
        self._remove_stale_stock()
        self._client.rename(f"{self._path}/{self.name}/index", f"{self._path}/index")
        self._stock = StockFiles(self._client, self._path)
        self._stock.remove_metadata()

    def _remove_stale_stock(self) -> None:
        """Removes PyTorch's metadata if the old index outranks it, since the new index would not."""
        stock = StockFiles(self._client, self._path)
        if not stock.metadata or not self._client.exists(f"{self._path}/index"):
            return
        with self._client.open(f"{self._path}/index", "rb") as index:
            if not is_void(index, data_folder(index), stock):
                stock.remove_metadata()

    def clean_up(self) -> None:
        client = self._client
        self._stock.remove_data()
        for name in client.listdir(self._path):
            # The one that was replaced may come from a host whose clock is ahead.
            if re.fullmatch(f"data-{_ID}", name) and (name < self.name or name == self._replaced):
                with contextlib.suppress(FileNotFoundError):
                    client.remove(f"{self._path}/{name}/index")
                if name != self._current():
                    remove_tree(client, f"{self._path}/{name}")
        # The parent of a mount point is not in the file system.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            for name in client.listdir(self._parent or "."):
                found = re.fullmatch(rf"{re.escape(self._sibling)}({_ID})(\.dead)?", name)
                if found and found[1] < self._id:
                    self._remove_sibling(posixpath.join(self._parent, name), found[1])

    def _remove_sibling(self, sibling: str, save: str) -> None:
        dead = sibling.removesuffix(".dead") + ".dead"
        for source, target in ((sibling, dead), (f"{dead}/data-{save}", f"{dead}/data")):
            with contextlib.suppress(FileNotFoundError):
                self._client.rename(source, target)
        remove_tree(self._client, dead)
