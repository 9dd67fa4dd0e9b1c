"""Sheen as an fsspec file system: `sheen:///path`. fsspec finds it by its entry point."""

import contextlib
import errno
import os
import posixpath
import secrets
import shutil
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import stringify_path

from ._client import BATCH_BYTES, BATCH_FILES, connect, remove_tree
from ._file import File
from ._values import AnyPath, Layout, Range

__all__ = ["SheenFileSystem"]

_ABSENT = (FileNotFoundError, NotADirectoryError)
_MAX_BATCHED_BYTES = 4 << 20


class _Batch:
    """The files that a `put` has read and not yet written."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._bytes = 0

    def add(self, path: str, data: bytes) -> None:
        self.files[path] = data
        self._bytes += len(data)

    def is_full(self) -> bool:
        return len(self.files) >= BATCH_FILES or self._bytes >= BATCH_BYTES

    def take(self) -> dict[str, bytes]:
        files, self.files, self._bytes = self.files, {}, 0
        return files


class SheenFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """`cluster` and `timeout` are those of `sheenfs.connect`. With `auto_mkdir`, writing makes directories.

    Unlike fsspec's defaults, nothing here takes a cluster that does not answer for a missing file.
    """

    protocol = "sheen"
    root_marker = "/"
    _extra_tokenize_attributes = ("_default_cluster",)

    class _DefaultCluster:
        """Keeps fsspec from answering with a cached instance after the variable has changed."""

        def __get__(self, *_: object) -> str | None:
            return os.environ.get("SHEEN_CLUSTER")

    _default_cluster = _DefaultCluster()

    def __init__(
        self,
        cluster: AnyPath | None = None,
        timeout: float | None = 60,
        auto_mkdir: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._client = connect(cluster, timeout=timeout)
        self.auto_mkdir = auto_mkdir

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        names = os.fsdecode(stringify_path(path)).removeprefix("sheen://").split("/")
        return "/" + "/".join(name for name in names if name not in ("", "."))

    def _describe(self, path: str, attributes: os.stat_result) -> dict[str, Any]:
        link: dict[str, Any] = {"islink": stat.S_ISLNK(attributes.st_mode)}
        if link["islink"]:
            link["destination"] = self._client.readlink(path)
            try:
                attributes = self._client.stat(path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EINVAL):
                    raise
        kind = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}.get(stat.S_IFMT(attributes.st_mode), "other")
        fields = ("size", "mode", "uid", "gid", "mtime", "ino", "nlink")
        return {"name": path, "type": kind, **link} | {
            name: getattr(attributes, f"st_{name}") for name in fields
        }

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return self._describe(path, self._client.stat(path, follow_symlinks=False))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            if not detail:
                return sorted(posixpath.join(path, name) for name in self._client.listdir(path))
            entries = sorted(self._client.stat_dir(path).items())
        except NotADirectoryError:
            return [self.info(path) if detail else self.info(path)["name"]]
        listing = [self._describe(posixpath.join(path, name), attributes) for name, attributes in entries]
        # As locally, a walk does not go through links: it would find files twice, and remove others'.
        return [
            one | {"type": "other"} if one["islink"] and one["type"] == "directory" else one
            for one in listing
        ]

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        **options: Any,
    ) -> Iterator[Any]:
        def omit(error: OSError) -> None:
            if not isinstance(error, (*_ABSENT, PermissionError)) and error.errno != errno.ELOOP:
                raise error

        # The base class does not pass `on_error` down, so deeper levels get the default.
        yield from super().walk(path, maxdepth, topdown, omit if on_error == "omit" else on_error, **options)

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except _ABSENT:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._client.exists(self._strip_protocol(path))

    def lexists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        (self._client.makedirs if create_parents else self._client.mkdir)(self._strip_protocol(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self._client.makedirs(self._strip_protocol(path), exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        self._client.rmdir(self._strip_protocol(path))

    def rm_file(self, path: str) -> None:
        self._client.remove(self._strip_protocol(path))

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        paths = self.expand_path(path)[::-1]
        for one, error in zip(paths, self._client.remove_many(paths, return_exceptions=True), strict=True):
            # A directory that cannot be removed may still be emptied.
            if error and recursive and not isinstance(error, _ABSENT):
                self._remove(one, recursive, maxdepth)
            elif error:
                raise error

    def _remove(self, path: str, recursive: bool, depth: int | None) -> None:
        if not stat.S_ISDIR(self._client.stat(path, follow_symlinks=False).st_mode) or not recursive:
            self._client.remove(path)
        elif depth is None:
            remove_tree(self._client, path)
        else:
            for name in self._client.listdir(path) if depth > 0 else ():
                self._remove(posixpath.join(path, name), recursive, depth - 1)
            if not self._client.listdir(path):
                self._client.rmdir(path)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """One name is moved atomically, and into `path2` if that is a directory."""
        if not isinstance(path1, str) or not isinstance(path2, str) or maxdepth or not self.lexists(path1):
            return super().mv(path1, path2, recursive, maxdepth)  # type: ignore[no-any-return]
        source, target = self._strip_protocol([path1, path2])
        if source != target and (path2.endswith("/") or self.isdir(target)):
            if path1.endswith("/"):
                return super().mv(path1, path2, recursive)  # type: ignore[no-any-return]
            target = posixpath.join(target, posixpath.basename(source))
        if self.auto_mkdir:
            self.makedirs(self._parent(target), exist_ok=True)
        self._client.rename(source, target)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        source, target = self._strip_protocol([path1, path2])
        if self.isdir(source):
            return self.makedirs(target, exist_ok=True)
        if self._client.exists(target) and os.path.samestat(
            self._client.stat(source), self._client.stat(target)
        ):
            raise shutil.SameFileError(f"{source!r} and {target!r} are the same file")
        with self._open(source) as reader, self._open(target, "wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)

    def touch(self, path: str, truncate: bool = True, **options: Any) -> None:
        self.open(path, "wb" if truncate else "ab", **options).close()

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **options: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
            file.write(value)

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        if not isinstance(path, dict) or options or self._intrans:
            return super().pipe(path, value, **options)  # type: ignore[no-any-return]
        self._write_many({self._strip_protocol(one): data for one, data in path.items()}, self.auto_mkdir)

    def _write_many(self, files: dict[str, Any], make_directories: bool) -> None:
        for directory in dict.fromkeys(map(posixpath.dirname, files)) if make_directories else ():
            try:
                if not self.isdir(directory):
                    self.makedirs(directory, exist_ok=True)
            except TimeoutError:
                raise
            except OSError:
                self._client.write_many(files, return_exceptions=True)
                raise
        self._client.write_many(files)

    def put(self, *arguments: Any, **options: Any) -> None:
        batch = _Batch()
        try:
            super().put(*arguments, _batch=batch, **options)
        except (KeyboardInterrupt, TimeoutError):
            batch.take()
            raise
        finally:
            if batch.files:
                self._write_many(batch.take(), True)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        callback: Callback = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        *,
        _batch: _Batch | None = None,
        **options: Any,
    ) -> None:
        """Under `put`, a short file joins a batch."""
        target = self._strip_protocol(rpath)
        if _batch and (_batch.is_full() or target in _batch.files):
            self._write_many(_batch.take(), True)
        is_short = os.path.isfile(lpath) and os.path.getsize(lpath) <= _MAX_BATCHED_BYTES
        if not _batch or not is_short or mode != "overwrite" or options or self._intrans:
            return super().put_file(lpath, rpath, callback, mode=mode, **options)  # type: ignore[no-any-return]
        with open(lpath, "rb") as file:
            data = file.read()
        _batch.add(target, data)
        callback.set_size(len(data))
        callback.relative_update(len(data))

    def _range(self, path: str, start: int | None, end: int | None) -> Range:
        path, start = self._strip_protocol(path), start or 0
        if start < 0 or (end is not None and end < 0):
            start, end, _ = slice(start, end).indices(self._client.stat(path).st_size)
        return Range(path, start, None if end is None else max(end - start, 0))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        return self._client.read_many([self._range(path, start, end)])[0]

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: Any = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        starts, ends = (
            edges if isinstance(edges, list) else [edges] * len(paths) for edges in (starts, ends)
        )
        if not isinstance(paths, list) or any(edge is not None and edge < 0 for edge in starts + ends):
            return list(super().cat_ranges(paths, starts, ends, max_gap, on_error, **options))
        ranges = [self._range(*one) for one in zip(paths, starts, ends, strict=True)]
        return self._client.read_many(ranges, return_exceptions=on_error == "return")

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, **options)
        ranges = [self._range(one, options.get("start"), options.get("end")) for one in paths]
        outcomes = zip(
            paths, self._client.read_many(ranges, return_exceptions=on_error != "raise"), strict=True
        )
        return {one: data for one, data in outcomes if on_error == "return" or isinstance(data, bytes)}

    def _open(
        self, path: str, mode: str = "rb", autocommit: bool = True, layout: Layout | None = None, **_: Any
    ) -> File:
        path = place = self._strip_protocol(path)
        if not autocommit and mode != "rb":
            if mode not in ("wb", "xb"):
                raise ValueError(f"a transaction can only write whole files, and not use the mode {mode!r}")
            place = posixpath.join(self._parent(path), f".sheen-{secrets.token_hex(8)}")
        try:
            file: Any = self._client.open(place, mode, layout=layout)
        except FileNotFoundError:
            if not self.auto_mkdir or "r" in mode:
                raise
            self.makedirs(self._parent(path), exist_ok=True)
            file = self._client.open(place, mode, layout=layout)
        if place != path:

            def commit() -> None:
                file.close()
                self._client.rename(place, path, replace=mode == "wb")

            def discard() -> None:
                with contextlib.suppress(OSError):
                    file.close()
                self._client.remove(place)

            file.commit, file.discard = commit, discard
        file.fs, file.path = self, path
        return file  # type: ignore[no-any-return]
