#!/usr/bin/env python3
"""Ordinary programs that a shared file system can silently give a wrong answer. It runs as root.

    wrong_answers.py A B [CASE ...]

Every case passes on a local ext4 directory given twice.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import multiprocessing
import os
import signal
import sqlite3
import struct
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from two_mounts import KIB, MIB, main, together

FORK = multiprocessing.get_context("fork")
LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_void_p
LIBC.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
IO_SETUP, IO_SUBMIT, IO_GETEVENTS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[os.uname().machine]


def same(got, expected, what):
    assert got == expected, f"{what}: expected {expected!r:.150}, got {got!r:.150}"


def gather(*jobs):
    """Starts the jobs together, each in a process, and returns what they return."""
    barrier, pipes = FORK.Barrier(len(jobs)), [FORK.Pipe() for _ in jobs]

    def run(job, pipe):
        barrier.wait()
        pipe.send(job())

    together(*(lambda job=job, pipe=pipe: run(job, pipe[1]) for job, pipe in zip(jobs, pipes, strict=True)))
    return [pipe[0].recv() for pipe in pipes]


def ending(job):
    """How a process that runs the job ends."""
    process = FORK.Process(target=job)
    process.start()
    process.join()
    return signal.Signals(-process.exitcode).name if process.exitcode < 0 else f"exit {process.exitcode}"


def sh(*command):
    done = subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]}: {done.stderr.strip()}"
    return done.stdout


def raw_map(fd, length):
    """Unlike Python's, it may reach past the end, and keeps no descriptor."""
    return LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)


def split_batches(a, b, count, size, put):
    def append(view, mark):
        fd = os.open(view / "log", os.O_WRONLY | os.O_APPEND)
        for _ in range(count):
            same(put(fd, mark), size, "written")
        os.close(fd)

    (a / "log").touch()
    gather(lambda: append(a, b"a"), lambda: append(b, b"b"))
    data = (a / "log").read_bytes()
    (a / "log").unlink()
    same(len(data), 2 * count * size, "size")
    lines = data.split(b"\n")[:-1]
    same(
        sum(len(line) != size - 1 or line.strip(line[:1]) != b"" for line in lines),
        0,
        f"mixed records of {2 * count}",
    )


@contextlib.contextmanager
def busy_host():
    spinners = [
        subprocess.Popen(["timeout", "30", "sh", "-c", "while :; do :; done"])
        for _ in range(2 * os.cpu_count())
    ]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.terminate()


def a_reader_at_the_tail_sees_only_written_bytes(a, b):
    """A log grows by records that cross stripes, on a busy host, while another mount follows it."""
    record, count = 70_001, 300

    def append():
        fd = os.open(a / "log", os.O_WRONLY | os.O_APPEND)
        for n in range(count):
            os.write(fd, bytes([n % 255 + 1]) * record)

    def follow():
        fd, seen, zeros = os.open(b / "log", os.O_RDONLY), 0, 0
        while seen < record * count:
            data = os.pread(fd, 4 * MIB, seen)
            seen, zeros = seen + len(data), zeros + data.count(0)
        return zeros

    with busy_host():
        for _ in range(12):
            (a / "log").touch()
            same(gather(append, follow)[1], 0, "zeros read")
            (a / "log").unlink()


def creating_a_name_that_others_unlink_succeeds(a, b):
    """Processes make and remove one lock file."""

    def work(view):
        errors = Counter()
        for _ in range(400):
            try:
                os.close(os.open(view / "lock", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            except OSError as error:
                errors[errno.errorcode[error.errno]] += 1
            with contextlib.suppress(FileNotFoundError):
                os.unlink(view / "lock")
        return errors

    same(
        dict(sum(gather(*(lambda view=view: work(view) for view in (a, b) * 2)), Counter())),
        {},
        "failed opens",
    )


def fallocate_refuses_more_than_there_is(a, _b):
    """A job checks for room before it starts."""
    fd, space = os.open(a / "f", os.O_RDWR | os.O_CREAT), os.statvfs(a)
    outcome = LIBC.fallocate(fd, 0, ctypes.c_long(0), ctypes.c_long(2 * space.f_blocks * space.f_frsize))
    error = ctypes.get_errno()
    os.unlink(a / "f")
    same((outcome, error), (-1, errno.ENOSPC), "the result and errno")


def a_file_handle_outlives_the_kernels_cache(a, _b):
    """Samba, the kernel's NFS server and backup agents open files by handle."""
    (a / "f").write_text("kept")
    handle, mount = ctypes.create_string_buffer(struct.pack("I", 128), 136), ctypes.c_int()
    assert LIBC.name_to_handle_at(-100, bytes(a / "f"), handle, ctypes.byref(mount), 0) == 0
    Path("/proc/sys/vm/drop_caches").write_text("2")
    fd = LIBC.open_by_handle_at(os.open(a, os.O_RDONLY), handle, os.O_RDONLY)
    same(os.read(fd, 9) if fd >= 0 else errno.errorcode[ctypes.get_errno()], b"kept", "the file")


def fallocate_by_a_stranger_clears_setgid(a, _b):
    """As a write does."""
    (a / "f").write_bytes(b"x" * 4 * KIB)
    (a / "f").chmod(0o2666)
    os.chdir(a)

    def punch():
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        assert LIBC.fallocate(os.open("f", os.O_RDWR), 3, ctypes.c_long(0), ctypes.c_long(KIB)) == 0

    same((ending(punch), oct((a / "f").stat().st_mode)), ("exit 0", "0o100666"), "the call and the mode")


def sqlite_in_wal_mode_keeps_every_commit(first, second):
    """Two hosts commit to one database."""

    def connect(view):
        return sqlite3.connect(view / "db", isolation_level=None, timeout=20)

    setup = connect(first)
    setup.execute("pragma journal_mode=wal")
    setup.execute("create table runs(who, n, pad)")
    setup.close()
    barrier = FORK.Barrier(2)

    def insert(view, who):
        db, done, errors = connect(view), 0, Counter()
        db.execute("select count(*) from runs").fetchall()
        barrier.wait()
        for n in range(100):
            try:
                db.execute("insert into runs values(?, ?, randomblob(500))", (who, n))
                done += 1
            except sqlite3.Error as error:
                errors[str(error)] += 1
        barrier.wait()
        db.close()
        return done, errors

    (x, xe), (y, ye) = gather(lambda: insert(first, "a"), lambda: insert(second, "b"))
    try:
        db = connect(second)
        found = (
            db.execute("select count(*) from runs").fetchone()[0],
            db.execute("pragma quick_check").fetchone()[0],
        )
    except sqlite3.Error as error:
        found = str(error)
    same((x + y, found, dict(xe + ye)), (200, (200, "ok"), {}), "commits, rows and errors")


def a_mapping_reaches_what_another_mount_added_and_synced(a, b):
    """A reader maps more than the file holds, and a writer adds pages and syncs."""
    (a / "f").write_bytes(b"m" * 128 * KIB)

    def read():
        address = raw_map(os.open(b / "f", os.O_RDONLY), 16 * MIB)
        assert ctypes.string_at(address, 1) == b"m"
        writer = os.open(a / "f", os.O_WRONLY)
        os.pwrite(writer, b"n" * 4 * KIB, 128 * KIB)
        os.pwrite(writer, b"N", 0)
        os.fsync(writer)
        os.close(writer)
        assert ctypes.string_at(address, 1) == b"N"
        assert ctypes.string_at(address + 128 * KIB, 1) == b"n"

    same(ending(read), "exit 0", "the reader")


def ranks_fill_their_own_rows_of_one_mapping(a, b):
    """Ranks store disjoint rows into one mapped array, and flush."""
    row, rows = 3072, 200
    with open(a / "f", "wb") as file:
        file.truncate(row * rows)
    maps = [mmap.mmap(os.open(view / "f", os.O_RDWR), 0) for view in (a, b)]
    for n in range(rows):
        maps[n % 2][n * row : (n + 1) * row] = bytes([n + 1]) * row
    for mapping in maps:
        mapping.flush()
        mapping.close()
    data = (a / "f").read_bytes()
    same(
        sum(data[n * row : (n + 1) * row] != bytes([n + 1]) * row for n in range(rows)),
        0,
        "damaged rows of 200",
    )


def seek_data_finds_what_a_live_mapping_stored(a, _b):
    """SEEK_DATA on a descriptor that was already open."""
    fd = os.open(a / "f", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 4 * MIB)
    mapping = mmap.mmap(fd, 0)
    mapping[MIB : 2 * MIB] = b"x" * MIB
    assert os.lseek(fd, 0, os.SEEK_DATA) <= MIB


def the_offset_after_an_append_is_its_end(a, b):
    """Writers take turns under flock, and note where each record went."""
    (a / "log").touch()
    fds, ends = [os.open(view / "log", os.O_WRONLY | os.O_APPEND) for view in (a, b)], []
    for n in range(6):
        fd = fds[n % 2]
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, b"%09d\n" % n)
        ends.append(os.lseek(fd, 0, os.SEEK_CUR))
        fcntl.flock(fd, fcntl.LOCK_UN)
    same(ends, [10, 20, 30, 40, 50, 60], "offsets")


def appended_records_of_3_mib_stay_whole(a, b):
    """Two nodes append large batches to one log, each with one write."""
    split_batches(a, b, 10, 3 * MIB, lambda fd, mark: os.write(fd, mark * (3 * MIB - 1) + b"\n"))


def appended_records_of_3_kb_in_many_pieces_stay_whole(a, b):
    """A record of 3,001 bytes is gathered by one writev from 301 pieces."""
    split_batches(a, b, 100, 3001, lambda fd, mark: os.writev(fd, [mark * 10 for _ in range(300)] + [b"\n"]))


def an_unnamed_file_is_published_by_link(a, b):
    """O_TMPFILE, then linkat."""
    fd = os.open(a, os.O_TMPFILE | os.O_WRONLY, 0o644)
    os.write(fd, b"done")
    os.link(f"/proc/self/fd/{fd}", "f", dst_dir_fd=os.open(a, os.O_RDONLY), follow_symlinks=True)
    same((b / "f").read_bytes(), b"done", "the file")


def an_overlay_keeps_its_upper_layer_here(a, b):
    """A container's writable layer lives on the shared file system."""
    for name in ("lower/d", "upper", "work"):
        (a / name).mkdir(parents=True)
    (a / "lower/f").write_text("old")
    top = Path(tempfile.mkdtemp())
    try:
        sh(
            "mount",
            "-t",
            "overlay",
            "o",
            "-o",
            f"lowerdir={a}/lower,upperdir={a}/upper,workdir={a}/work",
            top,
        )
        with (top / "f").open("a") as file:
            file.write("+new")
        (top / "f").rename(top / "g")
        (top / "d").rmdir()
        same((os.listdir(top), (b / "upper/g").read_text()), (["g"], "old+new"), "the layer")
    finally:
        subprocess.run(["umount", top], check=False, capture_output=True)
        top.rmdir()


def an_asynchronous_read_sees_what_was_added(a, b):
    """libaio reads with O_DIRECT what another mount has appended and closed."""
    (a / "f").write_bytes(b"1" * 128 * KIB)
    fd = os.open(b / "f", os.O_RDONLY | os.O_DIRECT)
    with (a / "f").open("ab") as file:
        file.write(b"2" * 128 * KIB)
    context, memory, event = ctypes.c_ulong(), mmap.mmap(-1, 128 * KIB), ctypes.create_string_buffer(32)
    address, one = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.c_long(1)
    block = ctypes.create_string_buffer(struct.pack("16xH2xIQQq16x", 0, fd, address, len(memory), 128 * KIB))
    assert LIBC.syscall(IO_SETUP, 1, ctypes.byref(context)) == 0
    assert LIBC.syscall(IO_SUBMIT, context, one, (ctypes.c_void_p * 1)(ctypes.addressof(block))) == 1
    assert LIBC.syscall(IO_GETEVENTS, context, one, one, event, None) == 1
    same(struct.unpack("16xq8x", event.raw)[0], 128 * KIB, "bytes read")


def rm_rf_of_one_tree_succeeds_on_two_nodes(a, b):
    """Two jobs clean up one tree."""
    for n in range(150):
        (a / f"t/{n % 10}/{n}").mkdir(parents=True)
        (a / f"t/{n % 10}/{n}/f").touch()
    runs = gather(
        *(
            lambda v=v: subprocess.run(["rm", "-rf", v / "t"], check=False, capture_output=True, text=True)
            for v in (a, b)
        )
    )
    said = Counter(line.rpartition(": ")[2] for run in runs for line in run.stderr.splitlines())
    same(
        ([run.returncode for run in runs], dict(said), os.listdir(a)),
        ([0, 0], {}, []),
        "exits, errors, names",
    )


def a_directory_replaced_by_rename_answers_fstat(a, _b):
    """An open, empty directory is replaced by rename, on the same mount."""
    (a / "old").mkdir()
    (a / "new").mkdir()
    fd = os.open(a / "old", os.O_RDONLY)
    (a / "new").rename(a / "old")
    same(os.fstat(fd).st_nlink, 0, "links")


CASES = [
    a_reader_at_the_tail_sees_only_written_bytes,
    creating_a_name_that_others_unlink_succeeds,
    fallocate_refuses_more_than_there_is,
    a_file_handle_outlives_the_kernels_cache,
    fallocate_by_a_stranger_clears_setgid,
    sqlite_in_wal_mode_keeps_every_commit,
    a_mapping_reaches_what_another_mount_added_and_synced,
    ranks_fill_their_own_rows_of_one_mapping,
    seek_data_finds_what_a_live_mapping_stored,
    the_offset_after_an_append_is_its_end,
    appended_records_of_3_mib_stay_whole,
    appended_records_of_3_kb_in_many_pieces_stay_whole,
    an_unnamed_file_is_published_by_link,
    an_overlay_keeps_its_upper_layer_here,
    an_asynchronous_read_sees_what_was_added,
    rm_rf_of_one_tree_succeeds_on_two_nodes,
    a_directory_replaced_by_rename_answers_fstat,
]

if __name__ == "__main__":
    main(CASES)
