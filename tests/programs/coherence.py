#!/usr/bin/env python3
"""Sizes, appends, mappings and removed inodes across two mounts. It runs as root.

    coherence.py A B [CASE ...]

Every case passes on a local directory given twice.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
from collections import Counter
from pathlib import Path

from system_calls import AIO_READ, AIO_WRITE, aio, aio_context, aligned, as_user, fails, open_both, record
from two_mounts import KIB, MIB, main, together
from wrong_answers import FORK, LIBC, busy_host, gather, same, sh, split_batches

LOG_SIZE = 24 * MIB


def follow(path, size):
    """Reads a growing file to `size`, and returns how many zeros it has seen."""
    fd, seen, zeros = os.open(path, os.O_RDONLY), 0, 0
    while seen < size:
        data = os.pread(fd, 4 * MIB, seen)
        seen += len(data)
        zeros += data.count(0)
    return zeros


def large_queued_and_relaxed_writes_leave_no_false_holes(a, b):
    def plain(path):
        fd = os.open(path, os.O_WRONLY)
        for _ in range(LOG_SIZE // (4 * MIB)):
            os.write(fd, b"x" * 4 * MIB)

    def queued(path):
        fd, context, data = os.open(path, os.O_WRONLY | os.O_DIRECT), aio_context(), aligned(b"x" * 8 * MIB)
        for offset in range(0, LOG_SIZE, len(data)):
            same(aio(context, AIO_WRITE, fd, [(data, offset)]), [len(data)], "written")

    with busy_host():
        for number, (write, relaxed) in enumerate([(plain, "off"), (queued, "off"), (plain, "on")] * 2):
            path = a / str(number)
            if "sheen" in sh("findmnt", "--noheadings", "--output=FSTYPE", "--target", a):
                sh("sheen", "setstripe", "-c", "4", "-S", "64k", path)
                sh("sheen", "relaxed", relaxed, path)
            path.touch()
            reader = os.open(b / path.name, os.O_RDONLY)
            zeros = gather(lambda w=write, p=path: w(p), lambda p=path: follow(b / p.name, LOG_SIZE))[1]
            same(zeros, 0, f"zeros after {write.__name__} writes")
            os.close(reader)
            path.unlink()


def a_mapping_that_follows_a_file_sees_no_zeros(a, b):
    (a / "f").write_bytes(b"x")

    def append():
        fd = os.open(a / "f", os.O_WRONLY | os.O_APPEND)
        for number in range(150):
            os.write(fd, b"x" * 30_001)
            if number % 3 == 0:
                os.fsync(fd)

    def watch():
        fd, seen, zeros = os.open(b / "f", os.O_RDONLY), 0, 0
        address = LIBC.mmap(None, 8 * MIB, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        while seen < 1 + 150 * 30_001:
            size = os.fstat(fd).st_size
            zeros += ctypes.string_at(address + seen, size - seen).count(0)
            seen = size
        return zeros

    same(gather(append, watch)[1], 0, "zeros")


def sendfile_and_libaio_reach_the_new_end_after_a_sync_or_a_lock(a, b):
    writer, reader = open_both(a, b, b"0" * 4 * KIB)
    direct, context = os.open(b / "f", os.O_RDONLY | os.O_DIRECT), aio_context()
    read_end, write_end = os.pipe()

    def unlock():
        fcntl.flock(writer, fcntl.LOCK_EX)
        fcntl.flock(writer, fcntl.LOCK_UN)

    points = [lambda: os.fsync(writer), unlock, lambda: fcntl.flock(reader, fcntl.LOCK_SH)]
    for number, point in enumerate(points, 1):
        block, memory = str(number).encode() * 4 * KIB, aligned(bytes(4 * KIB))
        os.pwrite(writer, block, number * len(block))
        point()
        same(
            aio(context, AIO_READ, direct, [(memory, number * len(block))]), [len(block)], f"libaio {number}"
        )
        same(os.sendfile(write_end, reader, number * len(block), MIB), len(block), f"sendfile {number}")
        assert memory[:] == os.read(read_end, MIB) == block


def an_idle_readers_kernel_learns_the_size_at_a_sync_or_an_unlock(a, b):
    def unlock(writer):
        fcntl.flock(writer, fcntl.LOCK_EX)
        fcntl.flock(writer, fcntl.LOCK_UN)

    for number, point in enumerate([os.fsync, unlock]):
        (a / str(number)).touch()
        reader, memory = os.open(b / str(number), os.O_RDONLY | os.O_DIRECT), aligned(bytes(4 * KIB))
        time.sleep(0.05)
        writer = os.open(a / str(number), os.O_WRONLY)
        os.write(writer, b"x" * 4 * KIB)
        point(writer)
        same(aio(aio_context(), AIO_READ, reader, [(memory, 0)]), [4 * KIB], f"libaio {number}")
        assert memory[:] == b"x" * 4 * KIB


def the_offset_after_an_append_is_right_with_no_lock_and_after_a_truncate(a, b):
    (a / "log").touch()
    fds, ends = [os.open(view / "log", os.O_WRONLY | os.O_APPEND) for view in (a, b)], []
    for number in range(6):
        os.write(fds[number % 2], b"x" * 1000)
        ends.append(os.lseek(fds[number % 2], 0, os.SEEK_CUR))
    same(ends, list(range(1000, 7000, 1000)), "offsets")
    os.ftruncate(fds[0], 5)
    os.write(fds[1], b"x")
    same(os.lseek(fds[1], 0, os.SEEK_CUR), 6, "the offset after a truncate")


def appends_of_64_mib_and_of_single_bytes_stay_whole(a, b):
    split_batches(a, b, 1, 64 * MIB, lambda fd, mark: os.write(fd, mark * (64 * MIB - 1) + b"\n"))
    with busy_host():
        split_batches(a, b, 50, 1000, lambda fd, mark: os.writev(fd, [mark] * 999 + [b"\n"]))


def an_idle_appender_does_not_hold_the_next_one_up(a, b):
    (a / "log").touch()
    fds = [os.open(view / "log", os.O_WRONLY | os.O_APPEND) for view in (a, b)]
    (a / "log").unlink()
    began = time.monotonic()
    for number in range(60):
        os.write(fds[number % 2], b"x" * MIB if number < 4 else b"x" * 300)
    # It would take minutes if each had to outwait the other.
    assert time.monotonic() - began < 50


def a_store_and_a_write_to_one_page_both_stay(a, b):
    (a / "f").write_bytes(bytes(MIB))
    mapping = mmap.mmap(os.open(a / "f", os.O_RDWR), 0)
    # It is alone with the file so far.
    mapping[0:1] = b"1"
    assert mapping[8 * KIB] == 0
    writer = os.open(b / "f", os.O_RDWR)
    same(os.pread(writer, 1, 0), b"1", "the first store")
    for offset in (2, 8 * KIB):
        mapping[offset : offset + 1] = b"m"
        os.pwrite(writer, b"w", offset + 1)
    mapping.flush()
    same([os.pread(writer, 2, offset) for offset in (2, 8 * KIB)], [b"mw", b"mw"], "the bytes")


def a_synchronous_write_shows_in_a_mapping(a, b):
    (a / "f").write_bytes(bytes(MIB))
    writer = os.open(a / "f", os.O_WRONLY | os.O_DSYNC)
    mapping = mmap.mmap(os.open(b / "f", os.O_RDONLY), 0, prot=mmap.PROT_READ)
    for number in range(3):
        same(mapping[0], number, "the byte")
        os.pwrite(writer, bytes([number + 1]), 0)


def a_store_of_what_a_byte_held_before_is_written(a, b):
    (a / "f").write_bytes(b"a" * MIB)
    fd, reader = os.open(a / "f", os.O_RDWR), os.open(b / "f", os.O_RDONLY)
    mapping = mmap.mmap(fd, 0)
    assert mapping[0:1] == b"a"
    sh("fallocate", "--punch-hole", "--offset=1", "--length=9", a / "f")
    mapping[1:2] = b"a"
    mapping.flush()
    same(os.pread(reader, 3, 0), b"aa\0", "the bytes after a punch")
    os.close(reader)
    # The mount gets the file to itself again meanwhile.
    for _ in range(25):
        os.pwrite(fd, b"b", 0)
        time.sleep(0.1)
    mapping[0:1] = b"a"
    mapping.flush()
    same((b / "f").read_bytes()[:1], b"a", "the byte after a write")


def a_lock_on_any_file_guards_a_counter_in_a_mapping(a, b):
    (a / "data").write_bytes(bytes(MIB))

    def count(view, lock_name):
        mapping = mmap.mmap(os.open(view / "data", os.O_RDWR), 0)
        lock = os.open(view / lock_name, os.O_RDWR | os.O_CREAT)
        for _ in range(60):
            fcntl.lockf(lock, fcntl.LOCK_EX)
            struct.pack_into("Q", mapping, 500_000, struct.unpack_from("Q", mapping, 500_000)[0] + 257)
            fcntl.lockf(lock, fcntl.LOCK_UN)

    for name in ("data", "lock"):
        gather(lambda name=name: count(a, name), lambda name=name: count(b, name))
    same(struct.unpack_from("Q", (b / "data").read_bytes(), 500_000), (240 * 257,), "the counter")


def a_small_mapped_file_is_shared_memory(a, b):
    (a / "f").write_bytes(bytes(8 * KIB))

    def answer(view, parity):
        mapping = mmap.mmap(os.open(view / "f", os.O_RDWR), 0)
        for turn in range(parity, 60, 2):
            while mapping[0] != turn:
                pass
            assert mapping[4 * KIB] == turn
            mapping[4 * KIB] = turn + 1
            mapping[0] = turn + 1

    together(lambda: answer(a, 0), lambda: answer(b, 1))


def what_another_mount_has_removed_answers_as_it_would_here(a, b):
    (a / "d").mkdir()
    os.mkfifo(a / "p")
    (a / "f").touch()
    folder, pipe = os.open(b / "d", os.O_RDONLY), os.open(b / "p", os.O_RDWR)
    path = os.open(b / "f", os.O_PATH)
    (a / "d").rmdir()
    (a / "p").unlink()
    (a / "f").unlink()
    time.sleep(2.5)
    same([os.fstat(fd).st_nlink for fd in (folder, pipe, path)], [0, 0, 0], "links")
    os.fchmod(folder, 0o700)
    same(
        (os.fstat(folder).st_mode, os.listdir(folder), os.listxattr(folder)), (0o40700, [], []), "the folder"
    )
    fails(errno.ENOENT, lambda: os.mkdir("x", dir_fd=folder))
    fails(errno.ENOENT, lambda: os.open("x", os.O_WRONLY | os.O_CREAT, dir_fd=folder))
    fails(errno.ENOENT, lambda: os.stat("x", dir_fd=folder))


def a_directory_that_another_mount_has_moved_can_be_renamed_and_used(a, b):
    cases = ("plain", "back", "open", "inside", "pair", "followed", "loop")
    for case in cases:
        for path in ("x/e/sub", "x/f", "y", "z"):
            (a / case / path).mkdir(parents=True)
            (b / case / path).stat()
    opened = os.open(b / "open/x/e", os.O_RDONLY)
    inside, followed, below = (
        os.open(b / path, os.O_PATH) for path in ("inside/x/e", "followed/x/e", "loop/x/e/sub")
    )
    # The kernel's names are then no longer recalled.
    time.sleep(3.5)
    for case in cases:
        (a / case / "x/e").rename(a / case / "y/e")

    (b / "plain/y/e").rename(b / "plain/z/e")
    same((b / "plain/z/e").stat().st_ino, (a / "plain/z/e").stat().st_ino, "the inode number")
    (b / "back/y/e").rename(b / "back/x/g")
    same(os.listdir(b / "back/x/g"), ["sub"], "the directory that is back")
    os.rename("../../y/e", "../../z/e", src_dir_fd=inside, dst_dir_fd=inside)
    (a / "pair/x/f").rename(a / "pair/z/f")
    (b / "pair/y/e").rename(b / "pair/z/f")

    (b / "open/y/e").rename(b / "open/z/e")
    for number in range(20):
        os.mkdir(f"{number}", dir_fd=opened)
        os.stat(f"{number}", dir_fd=opened)
        same((b / "open/z/e").stat().st_nlink, 4, "links by the new name")
        (b / f"open/z/e/{number}").rmdir()
        fails(errno.ENOENT, lambda n=number: os.stat(f"{n}", dir_fd=opened))
        same(os.fstat(opened).st_nlink, 3, "links by the old descriptor")

    for _ in range(3):
        (b / "followed/y/e").stat()
        time.sleep(0.5)
    same(os.readlink(f"/proc/self/fd/{followed}"), str(b / "followed/y/e"), "the path of a descriptor")

    (a / "loop/y/e/sub").rename(a / "loop/sub")
    (a / "loop/y/e").rename(a / "loop/sub/e")
    same(os.stat("e", dir_fd=below).st_ino, (a / "loop/sub/e").stat().st_ino, "a former parent")


def a_link_that_is_replaced_by_rename_is_never_missing(a, b):
    (a / "target").write_text("data")
    (a / "link").symlink_to("target")

    def replace():
        for _ in range(300):
            (a / "new").symlink_to("target")
            (a / "new").rename(a / "link")
        (a / "done").touch()

    def read():
        errors = Counter()
        while not (b / "done").exists():
            try:
                (b / "link").read_text()
            except OSError as error:
                errors[errno.errorcode[error.errno]] += 1
        return dict(errors)

    same(gather(replace, read)[1], {}, "errors")


def a_directorys_handle_finds_its_path_and_a_removed_files_is_stale(a, b):
    def handle_of(path):
        handle = ctypes.create_string_buffer(struct.pack("I", 128), 136)
        assert LIBC.name_to_handle_at(-100, bytes(path), handle, ctypes.byref(ctypes.c_int()), 0) == 0
        return handle

    (a / "x/y").mkdir(parents=True)
    (a / "f").write_bytes(bytes(2 * MIB))
    folder, file = handle_of(b / "x/y"), handle_of(b / "f")
    (a / "f").unlink()
    time.sleep(2)
    Path("/proc/sys/vm/drop_caches").write_text("2")
    anchor = os.open(b, os.O_RDONLY)
    fd = LIBC.open_by_handle_at(anchor, folder, os.O_RDONLY)
    same(os.readlink(f"/proc/self/fd/{fd}"), str((b / "x/y").resolve()), "the path")
    same(
        (LIBC.open_by_handle_at(anchor, file, os.O_RDONLY), ctypes.get_errno()),
        (-1, errno.ESTALE),
        "the file",
    )


def an_unnamed_file_has_its_makers_permissions_and_leaves_nothing(a, b):
    a.chmod(0o777)

    def make():
        os.umask(0o027)
        fd = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666)
        os.write(fd, b"x" * 2 * MIB)
        found = os.fstat(fd)
        same((found.st_mode, found.st_uid, found.st_nlink, found.st_size), (0o100640, 7, 0, 2 * MIB), "it")
        final = os.open(".", os.O_TMPFILE | os.O_RDWR | os.O_EXCL)
        fails(errno.ENOENT, lambda: os.link(f"/proc/self/fd/{final}", "f", dst_dir_fd=os.open(".", 0)))

    as_user(a, 7, [], make)
    same(os.listdir(b), [], "names")


def a_circle_of_record_locks_gives_edeadlk(a, b):
    fds, held = open_both(a, b), FORK.Barrier(2)

    def cross(own):
        fcntl.fcntl(fds[own], fcntl.F_SETLK, record(fcntl.F_WRLCK, own, 1))
        held.wait()
        try:
            fcntl.fcntl(fds[own], fcntl.F_SETLKW, record(fcntl.F_WRLCK, 1 - own, 1))
        except OSError as error:
            return error.errno
        return 0

    same(sorted(gather(lambda: cross(0), lambda: cross(1))), [0, errno.EDEADLK], "outcomes")


def fallocate_counts_only_the_room_that_a_file_lacks(a, _b):
    fd, space = os.open(a / "f", os.O_RDWR | os.O_CREAT), os.statvfs(a)
    os.write(fd, b"x" * MIB)
    os.posix_fallocate(fd, 0, 3 * MIB)
    fails(errno.ENOSPC, os.posix_fallocate, fd, 0, space.f_blocks * space.f_frsize + 8 * MIB)


CASES = [
    large_queued_and_relaxed_writes_leave_no_false_holes,
    a_mapping_that_follows_a_file_sees_no_zeros,
    sendfile_and_libaio_reach_the_new_end_after_a_sync_or_a_lock,
    an_idle_readers_kernel_learns_the_size_at_a_sync_or_an_unlock,
    the_offset_after_an_append_is_right_with_no_lock_and_after_a_truncate,
    appends_of_64_mib_and_of_single_bytes_stay_whole,
    an_idle_appender_does_not_hold_the_next_one_up,
    a_store_and_a_write_to_one_page_both_stay,
    a_synchronous_write_shows_in_a_mapping,
    a_store_of_what_a_byte_held_before_is_written,
    a_lock_on_any_file_guards_a_counter_in_a_mapping,
    a_small_mapped_file_is_shared_memory,
    what_another_mount_has_removed_answers_as_it_would_here,
    a_directory_that_another_mount_has_moved_can_be_renamed_and_used,
    a_link_that_is_replaced_by_rename_is_never_missing,
    a_directorys_handle_finds_its_path_and_a_removed_files_is_stale,
    an_unnamed_file_has_its_makers_permissions_and_leaves_nothing,
    a_circle_of_record_locks_gives_edeadlk,
    fallocate_counts_only_the_room_that_a_file_lacks,
]

if __name__ == "__main__":
    main(CASES)
