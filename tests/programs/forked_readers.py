"""Forked workers read a file, each through a device context of its own: CLIENT.toml PATH LOCAL_COPY."""

import multiprocessing
import os
import sys
from pathlib import Path

import sheenfs

client, path, expected = sheenfs.connect(sys.argv[1]), sys.argv[2], Path(sys.argv[3]).read_bytes()
file = client.open(path, "rb")


def contexts() -> int:
    return sum("uverbs" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


def check() -> None:
    buffer = bytearray(len(expected))
    assert file.read_ranges_into([0], [buffer]) == [len(expected)] and buffer == expected
    # As a feed's buffers are.
    registration, buffer[:] = client._connection().register(memoryview(buffer)), bytes(len(buffer))
    assert registration and client.read_many_into([path], [buffer]) == [len(expected)] and buffer == expected


def work() -> None:
    inherited = contexts()
    check()
    assert contexts() > inherited > 0


check()
workers = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(2)]
for worker in workers:
    worker.start()
check()
for worker in workers:
    worker.join(90)
assert [worker.exitcode for worker in workers] == [0, 0]
check()
