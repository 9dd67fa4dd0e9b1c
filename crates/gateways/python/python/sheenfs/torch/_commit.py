"""The folders of a checkpoint, and how one appears whole.

    PATH/index            names the data folder, and says where each tensor is
    PATH/data-ID/RANK     a rank's bytes

A save writes a new data folder, with its index inside, and commits by renaming that to `PATH/index`. If PATH
is new, all this happens in a hidden sibling, which is then renamed. IDs sort by time.

A save removes what older ones left. It first makes sure that they cannot commit any more: it takes away the
index that a save makes, empty, at its start, or the name of the sibling.
"""

import contextlib
import errno
import posixpath
import re
import secrets
import time

from .._client import Client, remove_tree
from .._file import File

_ID = "[0-9a-f]{24}"
# An index starts with this line, and one with the name of the data folder.
_MAGIC = b"sheen checkpoint 1\n"


def data_folder(index: File) -> str:
    if (magic := index.readline(len(_MAGIC))) != _MAGIC:
        newer = magic.startswith(_MAGIC[:-2])
        raise ValueError(
            f"{index.name!r} is {'of a newer format' if newer else 'not the index of a checkpoint'}"
        )
    return index.readline().decode().strip()


class Save:
    """One save to `path`, on the coordinator."""

    def __init__(self, client: Client, path: str, overwrite: bool) -> None:
        self._client, self._path = client, path
        self._replaced = self._current() if client.exists(f"{path}/index") else None
        if self._replaced and not overwrite:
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
            file.write(_MAGIC + f"{self.name}\n".encode() + contents)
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
        self._client.rename(f"{self._path}/{self.name}/index", f"{self._path}/index")

    def clean_up(self) -> None:
        client = self._client
        for name in client.listdir(self._path):
            # The one that was replaced may come from a host whose clock is ahead.
            if re.fullmatch(f"data-{_ID}", name) and (name < self.name or name == self._replaced):
                with contextlib.suppress(FileNotFoundError):
                    client.remove(f"{self._path}/{name}/index")
                if name != self._current():
                    remove_tree(client, f"{self._path}/{name}")
        with contextlib.suppress(PermissionError):
            for name in client.listdir(self._parent):
                found = re.fullmatch(rf"{re.escape(self._sibling)}({_ID})(\.dead)?", name)
                if found and found[1] < self._id:
                    self._remove_sibling(posixpath.join(self._parent, name), found[1])

    def _remove_sibling(self, sibling: str, save: str) -> None:
        dead = sibling.removesuffix(".dead") + ".dead"
        for source, target in ((sibling, dead), (f"{dead}/data-{save}", f"{dead}/data")):
            with contextlib.suppress(FileNotFoundError):
                self._client.rename(source, target)
        remove_tree(self._client, dead)
