"""Workloads for any file system, each given one empty directory as two mounts show it.

The second mount does the reading, with the kernel's caches dropped. Writes count until fsync returns.
"""

import multiprocessing
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from everyday import lines, tree
from harness import DEADLINE, MIB, drop_caches, fio

RANKS = 4
RECORD = 47_008
FILES = 1000
SMALL_FILE = random.Random(1).randbytes(3901)
VERBS = ("create", "stat", "read", "delete")
RANDOM = ("--direct=1", "--ioengine=libaio", "--iodepth=8", "--runtime=3")


def in_parallel(work: Callable[..., None], *arguments: object) -> float:
    """The seconds that it takes for each rank to run `work(rank, *arguments)` in a process of its own."""
    with multiprocessing.Pool(RANKS) as pool:
        began = time.perf_counter()
        pool.starmap_async(work, [(rank, *arguments) for rank in range(RANKS)], 1).get(DEADLINE)
        return time.perf_counter() - began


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
    seconds = in_parallel(write_records, paths, records)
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
    views: list[Path], verbs: tuple[str, ...] = VERBS, directories: tuple[str, ...] = (".",)
) -> dict[str, float]:
    """The ranks are dealt out over `directories`, which must exist."""
    rates = {}
    for verb in verbs:
        drop_caches()
        view = views[-1 if verb in ("stat", "read") else 0]
        seconds = in_parallel(each_small_file, [view / name for name in directories], verb)
        rates[f"small file {verb}"] = RANKS * FILES / seconds
    return rates


# Each takes the views, and the MiB of large files.
WORKLOADS: dict[str, Callable[[list[Path], int], dict[str, float]]] = {
    "large": large_files,
    "shared": lambda views, mib: shared_file(views, mib // 4),
    "small": lambda views, _: small_files(views),
    "tree": lambda views, _: tree(views),
    "lines": lambda views, _: lines(views),
}
