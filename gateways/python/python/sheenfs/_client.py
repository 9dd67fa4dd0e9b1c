"""Connecting, and calls by path."""

import io
import os
import posixpath
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from . import _native, _process
from ._file import File
from ._values import (
    AnyPath,
    Buffer,
    Layout,
    Range,
    byte_view,
    layout_fields,
    offset_value,
    path_text,
    stat_result,
)

_BinaryMode = Literal["rb", "wb", "ab", "xb", "r+b", "w+b", "a+b", "x+b", "rb+", "wb+", "ab+", "xb+"]
_TextMode = Literal["r", "w", "a", "x", "r+", "w+", "a+", "x+", "rt", "wt", "at", "xt"]
_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL}
# `write_many` copies and sends this much at a time. It writes a longer file from the caller's memory.
BATCH_FILES = 8192
BATCH_BYTES = 32 << 20


def _config_and_mount(cluster: str) -> tuple[str, bytes | None]:
    # A mount answers this by itself, where `stat` would wait for an MDS that is down.
    if not cluster.endswith(".toml") and (found := _native.find_mount(cluster)):
        return found
    if not stat.S_ISREG(os.stat(cluster).st_mode):
        raise ValueError(f"{cluster!r} is neither in a Sheen mount nor a client.toml")
    return os.path.abspath(cluster), None


def connect(cluster: AnyPath | None = None, *, timeout: float | None = 60) -> "Client":
    """Connects to the file system of a path in a mount or of a `client.toml`, by default `$SHEEN_CLUSTER`.

    A call raises `TimeoutError` once it has got no further for `timeout` seconds.
    """
    if cluster is None and not (cluster := os.environ.get("SHEEN_CLUSTER")):
        raise ValueError("name a mount point or a client.toml, or set SHEEN_CLUSTER to one")
    if timeout is not None and not 0 < timeout < 1e9:
        raise ValueError(f"the timeout is {timeout}, and not a positive number of seconds or None")
    config, mount = _config_and_mount(path_text(cluster))
    client = Client(config, timeout, mount)
    client._connection()
    return client


def _portion(wanted: AnyPath | Range | tuple[AnyPath, int, int | None]) -> tuple[str, int, int | None]:
    if not isinstance(wanted, tuple):
        return path_text(wanted), 0, None
    path, offset, length = wanted
    return path_text(path), offset_value(offset), None if length is None else offset_value(length, "length")


def _raising(outcomes: list[Any], return_exceptions: bool) -> list[Any]:
    for outcome in () if return_exceptions else outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


class Client:
    """A file system, from `connect`.

    If `connect` was given a mount, an absolute path under the mount point means the file that it means there,
    also as the target of a symbolic link. Every other path starts at the file system's root. A path that can
    be read both ways raises `OSError` with `EINVAL`.

    Threads may share it. It can be pickled, and used after a fork: each process makes its own connection,
    which lasts until it exits.
    """

    # The default of a pickle that lacks it.
    _mount: bytes | None = None

    def __init__(self, config: str, timeout: float | None, mount: bytes | None = None) -> None:
        self._config = config
        self._timeout = timeout
        self._mount = mount

    def __repr__(self) -> str:
        return f"<sheenfs.Client {self._config!r}>"

    def _connection(self) -> _native.Connection:
        return _process.current.connection(self._config, self._timeout, self._mount)

    @overload
    def open(self, path: AnyPath, mode: _BinaryMode, *, layout: Layout | None = None) -> File: ...

    @overload
    def open(
        self,
        path: AnyPath,
        mode: _TextMode = "r",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        layout: Layout | None = None,
    ) -> io.TextIOWrapper: ...

    @overload
    def open(self, path: AnyPath, mode: str, **options: Any) -> Any: ...

    def open(self, path: AnyPath, mode: str = "r", **options: Any) -> Any:
        """As the built-in `open`. A file that it makes gets `layout`."""
        layout, kinds = options.pop("layout", None) or Layout(), set(mode) & _FLAGS.keys()
        if (
            len(kinds) != 1
            or len(set(mode)) != len(mode)
            or set(mode) - kinds - {"+"} not in ({"b"}, {"t"}, set())
        ):
            raise ValueError(f"invalid mode: {mode!r}")
        if "b" in mode and any(value is not None for value in options.values()):
            raise ValueError(f"binary mode takes no {' or '.join(options)}")
        if "b" not in mode:
            # A wrong encoding must show before the file is emptied.
            options["encoding"] = io.text_encoding(options.get("encoding"))
            io.TextIOWrapper(io.BytesIO(), **options)
        name, kind = path_text(path), kinds.pop()
        flags = _FLAGS[kind] | (os.O_RDWR if "+" in mode else os.O_RDONLY if kind == "r" else os.O_WRONLY)
        handle = self._connection().open(
            name, flags, 0 if kind == "r" else _process.umask(), layout_fields(layout)
        )
        file = File(self, name, kind + "b" + "+" * ("+" in mode), handle)
        if kind == "a":
            file.seek(0, os.SEEK_END)
        if "b" in mode:
            return file
        # With `write_through` it holds nothing back that an exit could lose, or a fork could double.
        text = io.TextIOWrapper(file, write_through=True, **options)
        text.mode = mode  # type: ignore[misc]
        return text

    def _read(
        self, wanted: Iterable[Any], views: list[memoryview] | None, return_exceptions: bool
    ) -> list[Any]:
        if isinstance(wanted, str | bytes | Range):
            raise TypeError("a batch takes a list of paths or ranges, and not one")
        outcomes = self._connection().read_many([_portion(one) for one in wanted], views)
        return _raising(list(outcomes), return_exceptions)

    @overload
    def read_many(self, wanted: Iterable[AnyPath | Range]) -> list[bytes]: ...

    @overload
    def read_many(
        self, wanted: Iterable[AnyPath | Range], *, return_exceptions: bool
    ) -> list[bytes | OSError]: ...

    def read_many(self, wanted: Iterable[AnyPath | Range], *, return_exceptions: bool = False) -> list[Any]:
        """Reads whole files or ranges, all at once. A range is cut short at the end of its file.

        The first that fails raises an `OSError` that names it, or with `return_exceptions` has that in its
        place in the list.
        """
        return self._read(wanted, None, return_exceptions)

    def read_many_into(self, wanted: Iterable[AnyPath | Range], buffers: Sequence[Buffer]) -> list[int]:
        """As `read_many`, but the network puts the data in `buffers`. Returns the bytes in each.

        A buffer that is too small raises `ValueError`. After an exception the buffers hold anything.
        """
        return self._read(wanted, [byte_view(buffer, writable=True) for buffer in buffers], False)

    def write_many(
        self,
        files: Mapping[Any, Buffer] | Iterable[tuple[AnyPath, Buffer]],
        *,
        return_exceptions: bool = False,
    ) -> list[OSError | None]:
        """Makes or replaces whole files, durably and in few requests. Their directories must exist.

        `files` has a path and the data for each, and may be a generator. Every file is tried. Then the first
        that has failed raises an `OSError` that names it, or with `return_exceptions` has that in its place
        in the list.
        """
        outcomes: list[OSError | None] = []
        batch: list[tuple[str, bytes]] = []
        size = 0
        for path, data in files.items() if isinstance(files, Mapping) else files:
            name, view = path_text(path), byte_view(data, writable=False)
            if batch and (len(batch) == BATCH_FILES or size + view.nbytes > BATCH_BYTES):
                outcomes += self._connection().write_many(batch, _process.umask())
                batch, size = [], 0
            if view.nbytes > BATCH_BYTES:
                outcomes.append(self._write_long(name, view))
            else:
                batch.append((name, data if type(data) is bytes else view.tobytes()))
                size += view.nbytes
            # A generator may resize its buffer for the next file.
            view.release()
        outcomes += self._connection().write_many(batch, _process.umask())
        return _raising(outcomes, return_exceptions)

    def _write_long(self, path: str, data: memoryview) -> OSError | None:
        try:
            with self.open(path, "wb") as file:
                file.write(data)
        except TimeoutError:
            raise
        except OSError as error:
            return error
        return None

    def remove_many(
        self, paths: Iterable[AnyPath], *, return_exceptions: bool = False
    ) -> list[OSError | None]:
        """As `remove` for each path, in few requests. Failures are reported as by `write_many`."""
        if isinstance(paths, str | bytes):
            raise TypeError("a batch takes a list of paths, and not one")
        outcomes = self._connection().remove_many([path_text(path) for path in paths])
        return _raising(list(outcomes), return_exceptions)

    def stat(self, path: AnyPath, *, follow_symlinks: bool = True) -> os.stat_result:
        return stat_result(self._connection().stat(path_text(path), follow_symlinks))

    def exists(self, path: AnyPath) -> bool:
        """Unlike `os.path.exists`, it raises if it cannot tell."""
        try:
            self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def listdir(self, path: AnyPath = "/") -> list[str]:
        return [name for name, _ in self._connection().list(path_text(path), False)]

    def stat_dir(self, path: AnyPath = "/") -> dict[str, os.stat_result]:
        """Each name in a directory with its attributes, in few requests. Links are not followed."""
        return {name: stat_result(fields) for name, fields in self._connection().list(path_text(path), True)}

    def readlink(self, path: AnyPath) -> str:
        return self._connection().readlink(path_text(path))

    def mkdir(self, path: AnyPath, mode: int = 0o777) -> None:
        self._connection().mkdir(path_text(path), mode & 0o7777, _process.umask())

    def makedirs(self, path: AnyPath, mode: int = 0o777, exist_ok: bool = False) -> None:
        name = path_text(path)
        try:
            try:
                self.mkdir(name, mode)
            except FileNotFoundError:
                self.makedirs(posixpath.dirname(name.rstrip("/")), exist_ok=True)
                self.mkdir(name, mode)
        except OSError:
            if not (exist_ok and self.exists(name) and stat.S_ISDIR(self.stat(name).st_mode)):
                raise

    def remove(self, path: AnyPath) -> None:
        self._connection().remove(path_text(path))

    def rmdir(self, path: AnyPath) -> None:
        self._connection().rmdir(path_text(path))

    def rename(self, source: AnyPath, target: AnyPath, *, replace: bool = True) -> None:
        """Moves a name atomically and durably. Without `replace`, an existing target is an error."""
        try:
            self._connection().rename(path_text(source), path_text(target), replace)
        except OSError as error:
            error.filename2 = os.fsdecode(target)
            raise

    def layout(self, path: AnyPath) -> Layout:
        """A file's layout, or the one that a directory gives its new files."""
        count, size, first_ost, osts, pool, small_limit = self._connection().layout(path_text(path))
        return Layout(
            stripe_count=count,
            stripe_size=size,
            first_ost=first_ost,
            osts=tuple(osts),
            pool=pool,
            small_limit=small_limit,
        )

    def set_layout(self, directory: AnyPath, layout: Layout) -> None:
        """Sets the layout of a directory's future files. `Layout()` drops it."""
        self._connection().set_layout(path_text(directory), layout_fields(layout))


def remove_tree(client: Client, path: str) -> None:
    """Removes a directory and all below it. It follows no link, and others may be removing the same."""
    pending = [(path, False)]
    while pending:
        directory, emptied = pending.pop()
        try:
            if emptied:
                client.rmdir(directory)
                continue
            pending.append((directory, True))
            files = []
            for name, attributes in client.stat_dir(directory).items():
                if stat.S_ISDIR(attributes.st_mode):
                    pending.append((f"{directory}/{name}", False))
                else:
                    files.append(f"{directory}/{name}")
            for error in client.remove_many(files, return_exceptions=True):
                if error and not isinstance(error, FileNotFoundError):
                    raise error
        except FileNotFoundError:
            pass
