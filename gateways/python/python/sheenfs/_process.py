"""What each process has of its own: connections, open files, and the duty to end its sessions."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from datetime import timedelta

from . import _native

# How long a process that ends waits for servers that do not answer.
_EXIT_PATIENCE = timedelta(seconds=10)


class Process:
    def __init__(self) -> None:
        self.id = os.getpid()
        self._lock = threading.RLock()
        self._connections: dict[tuple[str, float | None, bytes | None], _native.Connection] = {}
        self._finalizer: object = None
        self.writers: weakref.WeakKeyDictionary[object, _native.Handle] = weakref.WeakKeyDictionary()

    def connection(self, config: str, timeout: float | None, mount: bytes | None) -> _native.Connection:
        # A worker may leave without running `atexit`.
        if not self._finalizer and multiprocessing.parent_process():
            self._finalizer = multiprocessing.util.Finalize(None, _end_worker, exitpriority=-100)
        key = (config, timeout, mount)
        if connection := self._connections.get(key):
            return connection
        with self._lock:
            if key not in self._connections:
                patience = None if timeout is None else timedelta(seconds=timeout)
                self._connections[key] = _native.Connection(config, patience, mount)
            return self._connections[key]

    def end(self) -> None:
        for handle in list(self.writers.values()):
            try:
                handle.close()
            except OSError as error:
                print(f"sheenfs: writes to a file that was left open may be lost: {error}", file=sys.stderr)
                if isinstance(error, TimeoutError):
                    break
        for connection in list(self._connections.values()):
            try:
                connection.shutdown(_EXIT_PATIENCE)
            except OSError as error:
                print(f"sheenfs: could not disconnect: {error}", file=sys.stderr)


current = Process()


def umask() -> int:
    """`os.umask` could only read it by changing it under the other threads."""
    with open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"\nUmask:")[2].split(maxsplit=1)[0], 8)


def _begin() -> Process:
    global current
    before, current = current, Process()
    return before


def end() -> None:
    """Saves what is buffered and gives up all leases, so that nobody has to wait for them to lapse.

    Files stay usable, and are opened again if need be: a wrapper may flush as the interpreter is torn down.
    """
    _begin().end()


def _end_worker() -> None:
    # Python 3.11 runs finalizers before it waits for the threads.
    if sys.version_info < (3, 12):
        threading._shutdown()  # type: ignore[attr-defined]
    end()


os.register_at_fork(after_in_child=_begin)
atexit.register(end)
