"""A load on two mounts of one file system that checks every result and times every step.

As a program, `load.py FILE_BYTES MOUNT MOUNT`, it prints a line whenever each worker has been through
another round. It runs until SIGINT, checks what it has left once more, and
exits 1 if any call failed or gave wrong data.
"""

import fcntl
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

KEPT_FILES = 4
RECORD = 47_008


def check(what: str, found: bytes, expected: bytes) -> None:
    if found != expected:
        raise OSError(f"{what} holds wrong data")


class Load:
    """Each worker is a generator that yields after each step."""

    def __init__(self, mounts: list[Path], file_bytes: int) -> None:
        self.mounts, self.file_bytes = mounts, file_bytes
        self.stopping = threading.Event()
        self.errors: list[Exception] = []
        self.longest = 0.0
        workers: list[Callable[[], Iterator[None]]] = [self.shared, self.names]
        workers += [partial(self.stream, side) for side in (0, 1)]
        self.steps = [0] * len(workers)
        self.threads = [threading.Thread(target=self.drive, args=pair) for pair in enumerate(workers)]

    def drive(self, number: int, worker: Callable[[], Iterator[None]]) -> None:
        try:
            began = time.monotonic()
            for _ in worker():
                self.longest = max(self.longest, time.monotonic() - began)
                self.steps[number] += 1
                time.sleep(0.01)
                began = time.monotonic()
        except Exception as error:  # noqa: BLE001 - whatever ends a worker fails the load
            self.errors.append(error)
            self.stopping.set()

    def numbers(self) -> Iterator[int]:
        number = 0
        while not self.stopping.is_set():
            yield number
            number += 1

    def stream(self, side: int) -> Iterator[None]:
        """Files are synced through one mount, and read through the other at once and again later."""
        writer, reader, kept = self.mounts[side], self.mounts[1 - side], {}
        for number in self.numbers():
            name = f"stream{side}.{number}"
            kept[name] = random.Random(name).randbytes(self.file_bytes)
            with open(writer / name, "xb") as file:
                file.write(kept[name])
                file.flush()
                os.fsync(file.fileno())
            yield
            check(name, (reader / name).read_bytes(), kept[name])
            yield
            if len(kept) > KEPT_FILES:
                oldest = next(iter(kept))
                check(oldest, (writer / oldest).read_bytes(), kept.pop(oldest))
                (reader / oldest).unlink()
                yield
        for name, data in kept.items():
            check(name, (reader / name).read_bytes(), data)

    def shared(self) -> Iterator[None]:
        """One file stays open on both mounts, and one of them holds a lock on it throughout."""
        with (
            open(self.mounts[0] / "shared", "x+b", 0) as first,
            open(self.mounts[1] / "shared", "r+b", 0) as second,
        ):
            fcntl.flock(first, fcntl.LOCK_EX)
            for number in self.numbers():
                writer, reader = (first, second) if number % 2 else (second, first)
                data, at = random.Random(number).randbytes(RECORD), number * 23 % 90 * RECORD
                os.pwrite(writer.fileno(), data, at)
                yield
                check("shared", os.pread(reader.fileno(), RECORD, at), data)
                yield
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            raise OSError("the lock was lost")

    def names(self) -> Iterator[None]:
        """Made a second time, each of these changes would fail."""
        for number in self.numbers():
            near, far = self.mounts[number % 2], self.mounts[1 - number % 2]
            (near / "first").mkdir()
            yield
            (far / "first").rename(far / "second")
            yield
            (near / "second").rmdir()
            yield

    def advance(self) -> None:
        """Waits until each worker has been through another round."""
        goal = [count + 3 for count in self.steps]
        while any(now < then for now, then in zip(self.steps, goal, strict=True)):
            if self.stopping.wait(0.01):
                return


@contextmanager
def loaded(mounts: list[Path], file_bytes: int = 3_300_000) -> Iterator[Load]:
    load = Load(mounts, file_bytes)
    for thread in load.threads:
        thread.start()
    try:
        yield load
    finally:
        load.stopping.set()
        for thread in load.threads:
            thread.join()
        if load.errors:
            raise SystemExit(f"the load failed: {load.errors!r}")


if __name__ == "__main__":
    with loaded([Path(mount) for mount in sys.argv[2:]], int(sys.argv[1])) as running:
        signal.signal(signal.SIGINT, lambda *_: running.stopping.set())
        while not running.stopping.is_set():
            running.advance()
            print("round", flush=True)
