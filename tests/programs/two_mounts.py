#!/usr/bin/env python3
"""Ordinary AI and HPC file use that has broken other distributed file systems.

    two_mounts.py A B [CASE ...]

A and B are two mounts of one file system. Every case passes on a local directory given twice.
"""

import fcntl
import mmap
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
# This is to catch a hang. Thousands of flushes are slow on a disk that another test streams to.
SECONDS_PER_CASE = int(os.environ.get("CASE_SECONDS", "90"))
Case = Callable[[Path, Path], None]


def together(*jobs: Callable[[], None]) -> None:
    """Runs each job in a process of its own, and fails if any does."""
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(jobs), "a parallel job failed"


def weights_map_shared_and_private(a: Path, b: Path) -> None:
    data = os.urandom(3 * MIB + 17)
    (a / "weights").write_bytes(data)
    for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE):
        with (b / "weights").open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ)
        assert mapping[:] == data


def appends_from_two_mounts_all_survive(a: Path, b: Path) -> None:
    def append(view: Path, who: str) -> None:
        fd = os.open(view / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for number in range(300):
            os.write(fd, f"{who} {number}\n".encode())
        os.close(fd)

    together(lambda: append(a, "a"), lambda: append(b, "b"))
    lines = (a / "log").read_text().splitlines()
    for who in "ab":
        assert [line for line in lines if line[0] == who] == [f"{who} {n}" for n in range(300)], "lines lost"


def size_is_fresh_after_close(a: Path, b: Path) -> None:
    (a / "f").write_bytes(b"x" * 4 * KIB)
    assert len((b / "f").read_bytes()) == 4 * KIB
    with (a / "f").open("ab") as file:
        file.write(b"y" * 400 * KIB)
    assert (b / "f").stat().st_size == 404 * KIB
    assert (b / "f").read_bytes() == b"x" * 4 * KIB + b"y" * 400 * KIB


def a_write_is_seen_through_an_open_descriptor(a: Path, b: Path) -> None:
    (a / "f").write_bytes(bytes(2 * MIB))
    reader = os.open(b / "f", os.O_RDONLY)
    assert os.pread(reader, 2 * MIB, 0) == bytes(2 * MIB)
    writer = os.open(a / "f", os.O_WRONLY)
    for value in range(1, 50):
        os.pwrite(writer, bytes([value]) * 100, MIB - 50)
        assert os.pread(reader, 100, MIB - 50) == bytes([value]) * 100, "stale read"


def a_file_replaced_by_rename_is_never_missing(a: Path, b: Path) -> None:
    def publish() -> None:
        for version in range(1, 100):
            (a / "tmp").write_bytes(bytes([version]) * 5000)
            (a / "tmp").rename(a / "latest")

    def poll() -> None:
        for _ in range(400):
            data = (b / "latest").read_bytes()
            assert len(data) == 5000 and len(set(data)) == 1

    (a / "latest").write_bytes(bytes(5000))
    together(publish, poll)


def flock_holds_across_mounts(a: Path, b: Path) -> None:
    (a / "f").touch()
    first, second = os.open(a / "f", os.O_RDWR), os.open(b / "f", os.O_RDWR)
    fcntl.flock(first, fcntl.LOCK_SH | fcntl.LOCK_NB)
    fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
    fcntl.flock(second, fcntl.LOCK_UN)
    try:
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(first)
        fcntl.flock(second, fcntl.LOCK_EX)
    else:
        raise AssertionError("an exclusive lock was granted beside a shared one")


def a_range_lock_guards_a_counter(a: Path, b: Path) -> None:
    def count(view: Path) -> None:
        fd = os.open(view / "f", os.O_RDWR)
        for _ in range(100):
            fcntl.lockf(fd, fcntl.LOCK_EX, 2560, 7600)
            value = int.from_bytes(os.pread(fd, 8, 7600), "little")
            os.pwrite(fd, (value + 1).to_bytes(8, "little"), 7600)
            fcntl.lockf(fd, fcntl.LOCK_UN, 2560, 7600)

    (a / "f").write_bytes(bytes(16 * KIB))
    together(lambda: count(a), lambda: count(b))
    assert int.from_bytes((a / "f").read_bytes()[7600:7608], "little") == 200, "updates lost"


def deleting_while_listing_skips_nothing(a: Path, _b: Path) -> None:
    (a / "d").mkdir()
    for number in range(2000):
        (a / "d" / f"sample-{number:08}.jpg").touch()
    for entry in os.scandir(a / "d"):
        os.unlink(entry.path)
    (a / "d").rmdir()


def a_childs_exit_leaves_the_file_open(a: Path, b: Path) -> None:
    fd = os.open(a / "f", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"1" * MIB)
    together(lambda: None)
    os.close(os.dup(fd))
    os.write(fd, b"2" * MIB)
    os.close(fd)
    assert (b / "f").read_bytes() == b"1" * MIB + b"2" * MIB


def hard_links_cross_directories(a: Path, b: Path) -> None:
    (a / "p").mkdir()
    (a / "e").mkdir()
    (a / "p/f").write_text("kept")
    os.link(a / "p/f", a / "e/f")
    assert (b / "p/f").samefile(b / "e/f") and (b / "e/f").stat().st_nlink == 2
    (a / "p/f").unlink()
    assert (b / "e/f").stat().st_nlink == 1, "stale link count"
    assert (b / "e/f").read_text() == "kept"


def truncate_follows_buffered_writes(a: Path, b: Path) -> None:
    fd = os.open(a / "f", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 468 * KIB)
    os.fsync(fd)
    os.pwrite(fd, b"x" * 4 * KIB, 468 * KIB)
    os.ftruncate(fd, 468 * KIB)
    assert os.fstat(fd).st_size == 468 * KIB
    os.ftruncate(fd, 472 * KIB)
    os.close(fd)
    assert (b / "f").read_bytes() == bytes(472 * KIB)


def an_open_file_outlives_its_name(a: Path, b: Path) -> None:
    data = os.urandom(2 * MIB)
    (a / "old").write_bytes(data)
    (a / "new").write_bytes(b"new")
    fd = os.open(b / "old", os.O_RDONLY)
    (a / "new").rename(a / "old")
    os.fchmod(fd, 0o600)
    assert os.fstat(fd).st_nlink == 0, "stale link count"
    assert os.pread(fd, 3 * MIB, 0) == data


CASES: list[Case] = [
    weights_map_shared_and_private,
    appends_from_two_mounts_all_survive,
    size_is_fresh_after_close,
    a_write_is_seen_through_an_open_descriptor,
    a_file_replaced_by_rename_is_never_missing,
    flock_holds_across_mounts,
    a_range_lock_guards_a_counter,
    deleting_while_listing_skips_nothing,
    a_childs_exit_leaves_the_file_open,
    hard_links_cross_directories,
    truncate_follows_buffered_writes,
    an_open_file_outlives_its_name,
]


def passes(case: Case, a: Path, b: Path) -> bool:
    def attempt() -> None:
        os.setpgid(0, 0)
        try:
            case(a, b)
        except (AssertionError, OSError) as error:
            print(f"FAIL {case.__name__}: {error!r} at: {traceback.extract_tb(error.__traceback__)[1].line}")
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    process.join(SECONDS_PER_CASE)
    if process.exitcode is None and process.pid:
        print(f"FAIL {case.__name__}: no answer in {SECONDS_PER_CASE} s")
        os.killpg(process.pid, 9)
    return process.exitcode == 0


def main(cases: list[Case]) -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    a, b, *names = sys.argv[1:]
    chosen = [case for case in cases if not names or case.__name__ in names]
    passed = 0
    for case in chosen:
        folder = f"{case.__name__}.{time.time_ns()}"
        (Path(a) / folder).mkdir()
        passed += passes(case, Path(a) / folder, Path(b) / folder)
    print(f"{passed} passed, {len(chosen) - passed} failed")
    sys.exit(not chosen or passed != len(chosen))


if __name__ == "__main__":
    main(CASES)
