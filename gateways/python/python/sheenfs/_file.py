"""Open files."""

import errno
import io
import operator
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native, _process
from ._values import MAX_OFFSET, Buffer, byte_view, offset_value, stat_result

if TYPE_CHECKING:
    from ._client import Client

_PEEK_BYTES = 4096


class File(io.BufferedIOBase):
    """A binary file from `Client.open`.

    The client reads ahead and writes behind under its leases, so there is no buffer to flush: a write that
    has returned is seen by every client. It is durable after `sync` or `close`, which also report one that
    was lost. A file that is only read may be used after a fork, and pickled.
    """

    def __init__(self, client: "Client", name: str, mode: str, handle: _native.Handle) -> None:
        self.name = name
        self.mode = mode
        self._client = client
        self._fid = handle.fid
        self._position = 0
        self._opener = _process.current.id
        self._opened: tuple[_process.Process, _native.Handle, threading.RLock] | None = self._take(handle)

    def _take(self, handle: _native.Handle) -> "tuple[_process.Process, _native.Handle, threading.RLock]":
        if self.mode != "rb":
            _process.current.writers[self] = handle
        return _process.current, handle, threading.RLock()

    def _use(self, access: str = "") -> "tuple[_native.Handle, threading.RLock]":
        """This process's handle, and the lock of the position."""
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if access and access not in self._access():
            raise io.UnsupportedOperation(f"the file is not open for {access}")
        if not self._opened or self._opened[0] is not _process.current:
            if self.mode != "rb" and self._opener != _process.current.id:
                raise OSError(
                    errno.EBADF, "only the process that opened a file for writing may use it", self.name
                )
            self._opened = self._take(
                self._client._connection().reopen(self.name, self._fid, self.mode != "rb")
            )
        return self._opened[1:]

    def _access(self) -> tuple[str, ...]:
        return (
            ("reading", "writing") if "+" in self.mode else ("reading" if self.mode == "rb" else "writing",)
        )

    def __getstate__(self) -> dict[str, Any]:
        if self.closed or self.mode != "rb":
            raise TypeError("only an open file that is only read can be pickled")
        return self.__dict__ | {"_opened": None}

    def __repr__(self) -> str:
        return f"<sheenfs.File name={self.name!r} mode={self.mode!r}>"

    def readable(self) -> bool:
        return self.seekable() and "reading" in self._access()

    def writable(self) -> bool:
        return self.seekable() and "writing" in self._access()

    def seekable(self) -> bool:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        return True

    def stat(self) -> os.stat_result:
        """The file's attributes, with every write that has returned."""
        return stat_result(self._use()[0].stat())

    @property
    def size(self) -> int:
        """The file's length."""
        return self.stat().st_size

    def tell(self) -> int:
        self.seekable()
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with self._use()[1]:
            if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
                raise ValueError(f"whence is {whence}, and not 0, 1 or 2")
            base = self.size if whence == os.SEEK_END else self._position if whence == os.SEEK_CUR else 0
            if not 0 <= (position := base + operator.index(offset)) <= MAX_OFFSET:
                raise OSError(errno.EINVAL, f"cannot seek to {position}", self.name)
            self._position = position
            return position

    def read(self, size: int | None = -1, /) -> bytes:
        handle, lock = self._use("reading")
        with lock:
            data = handle.read(
                MAX_OFFSET if size is None or size < 0 else min(size, MAX_OFFSET), self._position
            )
            self._position += len(data)
            return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        return self._use("reading")[0].read(_PEEK_BYTES, self._position)

    def readinto(self, buffer: Buffer, /) -> int:
        """Fills `buffer`, unless the file ends. From 4 MiB on, the network fills it with no copy."""
        handle, lock = self._use("reading")
        with lock:
            count = handle.read_into(byte_view(buffer, writable=True), self._position)
            self._position += count
            return count

    readinto1 = readinto

    def read_ranges_into(self, offsets: Sequence[int], buffers: Sequence[Buffer]) -> list[int]:
        """Fills each buffer from its offset, all at once and with no copy. The position stays.

        Returns the bytes in each, which are fewer only at the end of the file. The rest of that buffer
        holds anything, as all of them do after an exception.
        """
        if len(offsets) != len(buffers):
            raise ValueError(f"there are {len(offsets)} offsets, and {len(buffers)} buffers")
        views = [byte_view(buffer, writable=True) for buffer in buffers]
        return self._use("reading")[0].read_ranges_into([offset_value(offset) for offset in offsets], views)

    def write(self, data: Buffer, /) -> int:
        (handle, lock), view = self._use("writing"), byte_view(data, writable=False)
        with lock:
            if "a" in self.mode and view:
                self._position = handle.append(view)
            elif view:
                handle.write(view, self._position)
                self._position += len(view)
            return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        size = offset_value(self._position if size is None else size, "size")
        self._use("writing")[0].truncate(size)
        return size

    def sync(self) -> None:
        """Makes every write durable, or raises the error of one that was lost."""
        self._use()[0].sync()

    def close(self) -> None:
        opened, self._opened = self._opened, None
        try:
            if opened and opened[0] is _process.current:
                opened[1].close()
        finally:
            super().close()
