"""Workloads for any file system, each given one empty directory as two or more mounts show it.

The last mount does the reading, with the kernel's caches dropped. Writes count until fsync returns.
"""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from everyday import lines, tree
from harness import MIB, drop_caches, fio, in_processes

RANKS = 4
RECORD = 47_008
FILES = 1000
SMALL_FILE = random.Random(1).randbytes(3901)
VERBS = ("create", "stat", "read", "delete")
LONGEST_CREATE = "the longest of those creates"
RANDOM = ("--direct=1", "--ioengine=libaio", "--iodepth=8", "--runtime=3")


def streams(views: list[Path], mib: int, *options: str) -> dict[str, float]:
    written = fio(views[0], "write", RANKS, mib, "--fallocate=none", *options)
    drop_caches()
    return {"stream write": written, "stream read": fio(views[-1], "read", RANKS, mib, *options)}


def large_files(views: list[Path], mib: int, *options: str) -> dict[str, float]:
    def read_at_random(size: str) -> float:
        drop_caches()
        return fio(views[-1], "randread", RANKS, mib, *RANDOM, f"--bs={size}", *options)

    return streams(views, mib, *options) | {
        "128 KiB random read": read_at_random("128k"),
        "4 KiB random read": read_at_random("4k") * MIB / 4096,
    }


def write_records(rank: int, paths: list[Path], records: int) -> None:
    record = bytes([rank + 1]) * RECORD
    with paths[rank % len(paths)].open("r+b", buffering=0) as file:
        for number in range(rank, records, RANKS):
            os.pwrite(file.fileno(), record, number * RECORD)
        os.fsync(file.fileno())


def shared_file(views: list[Path], mib: int) -> dict[str, float]:
    """Half of the ranks use each mount. A file that reads back wrong scores 0."""
    paths, records = [view / "shared" for view in views], mib * MIB // RECORD
    paths[0].touch()
    seconds, _ = in_processes(RANKS, 0, write_records, paths, records)
    drop_caches()
    with paths[0].open("rb") as file:
        intact = all(file.read(RECORD) == bytes([number % RANKS + 1]) * RECORD for number in range(records))
    return {"shared strided write": intact * records * RECORD / MIB / seconds}


def each_small_file(rank: int, directories: list[Path], verb: str) -> None:
    for number in range(FILES):
        path = directories[rank % len(directories)] / f"f.{rank}.{number}"
        if verb == "create":
            path.write_bytes(SMALL_FILE)
        elif verb == "delete":
            path.unlink()
        elif not (
            path.stat().st_size == len(SMALL_FILE) if verb == "stat" else path.read_bytes() == SMALL_FILE
        ):
            raise OSError(f"{path} is not as it was written")


def small_files(
    views: list[Path], verbs: tuple[str, ...] = VERBS, directories: tuple[str, ...] = (".",), user: int = 0
) -> dict[str, float]:
    """The ranks are dealt out over `directories`, which must exist."""
    rates = {}
    for verb in verbs:
        drop_caches()
        view = views[-1 if verb in ("stat", "read") else 0]
        seconds, _ = in_processes(RANKS, user, each_small_file, [view / name for name in directories], verb)
        rates[f"small file {verb}"] = RANKS * FILES / seconds
    return rates


def create_beside_others(rank: int, views: list[Path]) -> float:
    """The seconds of the slowest create."""
    longest = 0.0
    for number in range(FILES):
        began = time.perf_counter()
        (views[rank % len(views)] / f"f.{rank}.{number}").write_bytes(SMALL_FILE)
        longest = max(longest, time.perf_counter() - began)
    return longest


def one_directory(views: list[Path], user: int) -> dict[str, float]:
    """Each rank has a mount of its own, if there are enough."""
    seconds, longest = in_processes(RANKS, user, create_beside_others, views)
    return {"small creates, four mounts": RANKS * FILES / seconds, LONGEST_CREATE: max(longest) * 1000}


# Each takes the views, the MiB of large files, and the user for small ones.
WORKLOADS: dict[str, Callable[[list[Path], int, int], dict[str, float]]] = {
    "large": lambda views, mib, _: large_files(views, mib),
    "shared": lambda views, mib, _: shared_file(views[:2], mib // 4),
    "small": lambda views, _, user: small_files(views, user=user),
    "directory": lambda views, _, user: one_directory(views, user),
    "tree": lambda views, _, user: tree(views, user),
    "lines": lambda views, _, user: lines(views, user),
}
