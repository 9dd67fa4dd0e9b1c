#!/usr/bin/env python3
"""What Linux programs expect of single system calls, across two mounts. It runs as root.

    system_calls.py A B [CASE ...]

Every case passes on a local ext4 directory given twice.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import signal
import struct
import subprocess
import time

from two_mounts import KIB, MIB, main, together

LIBC = ctypes.CDLL(None, use_errno=True)
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16
NOREPLACE, EXCHANGE = 1, 2
CWD = -100
IO_SETUP, IO_SUBMIT, IO_GETEVENTS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[os.uname().machine]
AIO_READ, AIO_WRITE = 0, 1


def c_call(name, *arguments):
    if getattr(LIBC, name)(*arguments):
        raise OSError(ctypes.get_errno(), name)


def fallocate(fd, mode, offset, length):
    c_call("fallocate", fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def aio_context():
    context = ctypes.c_ulong()
    c_call("syscall", IO_SETUP, 64, ctypes.byref(context))
    return context


def aio(context, opcode, fd, transfers):
    """Submits pairs of a mapping and an offset at once, and returns their results in that order."""
    blocks = []
    for tag, (memory, offset) in enumerate(transfers):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        block = struct.pack("Q8xH2xIQQq16x", tag, opcode, fd, address, len(memory), offset)
        blocks.append(ctypes.create_string_buffer(block))
    count, events = ctypes.c_long(len(blocks)), ctypes.create_string_buffer(32 * len(blocks))
    pointers = (ctypes.c_void_p * len(blocks))(*map(ctypes.addressof, blocks))
    assert LIBC.syscall(IO_SUBMIT, context, count, pointers) == len(blocks)
    assert LIBC.syscall(IO_GETEVENTS, context, count, count, events, None) == len(blocks)
    return [result for _, result in sorted(struct.iter_unpack("Q8xq8x", events.raw))]


def aligned(data):
    memory = mmap.mmap(-1, len(data))
    memory[:] = data
    return memory


def fails(number, call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        assert error.errno == number, error
    else:
        raise AssertionError(f"no {errno.errorcode[number]}")


def as_user(folder, uid, groups, job):
    def run():
        os.chdir(folder)
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        job()

    together(run)


def open_both(a, b, data=b""):
    (a / "f").write_bytes(data)
    return os.open(a / "f", os.O_RDWR), os.open(b / "f", os.O_RDWR)


def record(kind, start, length):
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


def cached_names_and_attributes_follow_every_change(a, b):
    for number in range(30):
        assert not (b / "f").exists()
        (a / "f").write_bytes(b"x" * number)
        assert (b / "f").stat().st_size == number
        os.utime(a / "f", ns=(1, 10**18 + number))
        (a / "f").chmod(0o600 + number)
        assert ((b / "f").stat().st_mtime_ns, (b / "f").stat().st_mode) == (
            10**18 + number,
            0o100600 + number,
        )
        (a / "f").rename(a / "g")
        assert os.listdir(b) == ["g"] and (b / "g").stat().st_ino == (a / "g").stat().st_ino
        (b / "g").unlink()
        time.sleep(0.6 * (number % 10 == 0))


def renames_refuse_and_exchange(a, b):
    (a / "f").write_text("file")
    (a / "d").mkdir()
    names = (CWD, bytes(a / "f"), CWD, bytes(a / "d"))
    assert (b / "f").is_file() and (b / "d").is_dir()
    fails(errno.EEXIST, c_call, "renameat2", *names, NOREPLACE)
    c_call("renameat2", *names, EXCHANGE)
    assert (b / "f").is_dir() and (b / "d").read_text() == "file"


def any_bytes_make_a_name_and_limits_give_their_errno(a, b):
    name = bytes(range(1, 256)).replace(b"/", b"\xff")
    os.mkdir(bytes(a) + b"/" + name)
    assert os.listdir(bytes(b)) == [name]
    fails(errno.ENAMETOOLONG, os.mkdir, a / ("x" * 256))
    fails(errno.ENAMETOOLONG, os.stat, a / ("x" * 256))
    fd, _ = open_both(a, b)
    fails(errno.EFBIG, fallocate, fd, 0, 2**63 - 1, 2)
    os.pwrite(fd, b"x", 2**40)
    assert os.lseek(os.open(b / "f", os.O_RDONLY), 0, os.SEEK_DATA) == 2**40


def a_removed_directory_or_pipe_still_answers_fstat(a, _b):
    (a / "d").mkdir()
    os.mkfifo(a / "p")
    fds = os.open(a / "d", os.O_RDONLY), os.open(a / "p", os.O_RDWR)
    (a / "d").rmdir()
    (a / "p").unlink()
    assert [os.fstat(fd).st_nlink for fd in fds] == [0, 0]


def extended_attributes_keep_their_rules(a, b):
    (a / "f").touch(0o644)
    fails(errno.ENODATA, os.getxattr, b / "f", "user.a")
    for value in (os.urandom(64 * KIB), b"", b"\0\xff" * 500):
        os.setxattr(a / "f", "user.a", value)
        assert os.getxattr(b / "f", "user.a") == value
    os.setxattr(a / "f", "trusted.t", b"root's")
    assert sorted(os.listxattr(b / "f")) == ["trusted.t", "user.a"]
    fails(errno.EEXIST, os.setxattr, b / "f", "user.a", b"", os.XATTR_CREATE)
    fails(errno.ENODATA, os.setxattr, b / "f", "user.b", b"", os.XATTR_REPLACE)
    fails(errno.EOPNOTSUPP, os.setxattr, b / "f", "other.a", b"")
    fails(errno.ERANGE, os.setxattr, b / "f", "user." + "x" * 251, b"")
    fails(errno.E2BIG, os.setxattr, b / "f", "user.a", bytes(64 * KIB + 1))
    fails(errno.ENOSPC, lambda: [os.setxattr(b / "f", f"user.{n}", bytes(60 * KIB)) for n in range(18)])

    def stranger():
        assert "trusted.t" not in os.listxattr("f")
        fails(errno.EACCES, os.removexattr, "f", "user.a")

    as_user(b, 1001, [], stranger)
    os.removexattr(b / "f", "user.a")
    fails(errno.ENODATA, os.removexattr, a / "f", "user.a")


def acls_grant_mask_and_are_inherited(a, b):
    def shell(script, folder=a):
        return subprocess.run(
            ["sh", "-ec", script], cwd=folder, check=True, stdout=subprocess.PIPE
        ).stdout.split()

    def may(uid, groups, *modes):
        def check():
            assert [os.access("d/f", mode) for mode in (os.R_OK, os.W_OK)] == [m in modes for m in "rw"]
            if "w" in modes:
                os.close(os.open("d/f", os.O_RDWR))

        as_user(b, uid, groups, check)

    shell("mkdir d; setfacl -d -m u:1001:rwx,g:2000:r,o::- d; umask 077; touch d/f")
    assert shell("stat -c %a d/f; getfacl -cnE d/f", b) == (
        b"660 user::rw- user:1001:rwx group::r-x group:2000:r-- mask::rw- other::---".split()
    )
    may(1001, [], "r", "w")
    may(1002, [7, 2000], "r")
    may(1002, [])
    shell("chmod g=r d/f")
    may(1001, [], "r")
    shell("setfacl -b d/f; setfacl -k d; umask 077; touch d/g")
    may(1001, [])
    assert (b / "d/g").stat().st_mode == 0o100600 and not os.listxattr(b / "d/f")


def a_write_by_a_stranger_clears_setuid(a, b):
    (a / "f").write_bytes(b"x")
    for change in (
        lambda fd: os.write(fd, b"y"),
        lambda fd: fallocate(fd, 0, 0, 9),
        lambda fd: os.ftruncate(fd, 1),
    ):
        (a / "f").chmod(0o6777)
        as_user(b, 1001, [], lambda change=change: change(os.open("f", os.O_WRONLY)))
        assert (a / "f").stat().st_mode == 0o100777


def a_write_clears_privileges_that_another_mount_set_after_the_open(a, b):
    _, fd = open_both(a, b, b"x")
    os.write(fd, b"y")
    (a / "f").chmod(0o4777)
    as_user(b, 1001, [], lambda: os.write(fd, b"y"))
    assert (a / "f").stat().st_mode == 0o100777
    os.setxattr(a / "f", "security.capability", struct.pack("5I", 0x2000001, 1 << 13, 0, 0, 0))
    os.write(fd, b"y")
    fails(errno.ENODATA, os.getxattr, a / "f", "security.capability")


def a_dirty_mapping_does_not_undo_a_truncate(a, b):
    first, second = open_both(a, b, bytes(2 * MIB))
    there = mmap.mmap(second, 0)
    there[5], there[MIB] = 1, 1
    os.ftruncate(first, 10)
    os.pwrite(first, b"new", 4)
    there.flush(0, 4 * KIB)
    os.fsync(second)
    assert (a / "f").read_bytes() == b"\0\0\0\0new\0\0\0"


def holes_are_punched_found_and_not_counted(a, b):
    data = bytearray(os.urandom(9 * MIB))
    first, second = open_both(a, b, data)
    assert os.pread(second, 10 * MIB, 0) == data
    fallocate(first, PUNCH_HOLE | KEEP_SIZE, MIB - 100, 6 * MIB + 200)
    data[MIB - 100 : 7 * MIB + 100] = bytes(6 * MIB + 200)
    assert os.pread(second, 10 * MIB, 0) == data
    seeks = [(0, os.SEEK_HOLE), (MIB + 5, os.SEEK_HOLE), (MIB, os.SEEK_DATA), (7 * MIB, os.SEEK_HOLE)]
    assert [os.lseek(second, *seek) for seek in seeks] == [MIB, MIB + 5, 7 * MIB, 9 * MIB]
    fails(errno.ENXIO, os.lseek, second, 9 * MIB, os.SEEK_HOLE)
    assert 3 * MIB <= os.fstat(second).st_blocks * 512 < 4 * MIB
    fallocate(first, 0, 0, 5)
    fallocate(first, KEEP_SIZE, 0, 20 * MIB)
    assert os.fstat(second).st_size == 9 * MIB
    fallocate(first, ZERO_RANGE, 8 * MIB, 3 * MIB)
    fallocate(second, 0, 0, 12 * MIB + 1)
    assert os.pread(first, 20 * MIB, 0) == data[: 8 * MIB] + bytes(4 * MIB + 1)


def copies_read_what_the_other_mount_wrote(a, b):
    first, second = open_both(a, b, bytes(3 * MIB))
    copy = os.open(b / "copy", os.O_RDWR | os.O_CREAT)
    for _ in range(2):
        data = os.urandom(3 * MIB)
        os.pwrite(first, data, 0)
        assert os.copy_file_range(second, copy, 4 * MIB, 7, 0) == 3 * MIB - 7
        assert (a / "copy").read_bytes()[: 3 * MIB - 7] == data[7:]
        os.fsync(first)
        os.lseek(copy, 0, os.SEEK_SET)
        assert os.sendfile(copy, second, 0, 3 * MIB) == 3 * MIB and (a / "copy").read_bytes() == data


def mappings_see_each_other_at_msync_and_close(a, b):
    first, second = open_both(a, b, bytes(2 * MIB))
    here, there = mmap.mmap(first, 0), mmap.mmap(second, 0)
    private = mmap.mmap(second, 0, mmap.MAP_PRIVATE)
    private[MIB] = 200
    for value in range(1, 20):
        assert there[MIB] == here[5] == value - 1
        here[MIB], there[5] = value, value
        together(here.flush, there.flush)
    with (a / "f").open("r+b") as file:
        file.write(b"closed")
    assert (there[:6], here[:6], private[MIB]) == (b"closed", b"closed", 200)


def programs_run_and_are_replaced(a, b):
    for program, status in (("true", 0), ("false", 1)):
        shutil.copy(shutil.which(program), a / "program")
        assert subprocess.run([b / "program"], check=False).returncode == status


def direct_and_synchronous_files_work(a, b):
    block = mmap.mmap(-1, 64 * KIB)
    block.write(os.urandom(64 * KIB))
    os.pwrite(os.open(a / "f", os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_SYNC), block, 4 * KIB)
    back = mmap.mmap(-1, 64 * KIB)
    assert os.preadv(os.open(b / "f", os.O_RDONLY | os.O_DIRECT), [back], 4 * KIB) == 64 * KIB
    assert back[:] == block[:]


def asynchronous_reads_and_writes_work(a, b):
    context, size = aio_context(), MIB + 8 * KIB
    (a / "f").write_bytes(bytes(16 * size))
    parts = [(aligned(os.urandom(size)), at * size) for at in range(16)]
    assert aio(context, AIO_WRITE, os.open(a / "f", os.O_WRONLY | os.O_DIRECT), parts) == [size] * 16
    read = [(aligned(bytes(size)), at * size) for at in range(17)]
    assert aio(context, AIO_READ, os.open(b / "f", os.O_RDONLY | os.O_DIRECT), read) == [size] * 16 + [0]
    assert [memory[:] for memory, _ in read[:16]] == [memory[:] for memory, _ in parts]


def the_pieces_of_an_asynchronous_append_keep_their_order(a, b):
    """The kernel splits it at 1 MiB, and the short piece is the quicker to take."""
    context, large, small = aio_context(), aligned(os.urandom(MIB + 4 * KIB)), os.urandom(4 * KIB)
    for between, direct in ((b"", os.O_DIRECT), (small, os.O_DIRECT), (small, 0)):
        ours = os.open(a / "f", os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC | direct)
        with (b / "f").open("ab", buffering=0) as theirs:
            for _ in range(12):
                assert aio(context, AIO_WRITE, ours, [(large, 0)]) == [len(large)]
                theirs.write(between)
        os.close(ours)
        assert (b / "f").read_bytes() == (large[:] + between) * 12


def record_locks_split_report_and_go_with_any_close(a, b):
    first, second = open_both(a, b)

    def holder(start):
        found = fcntl.fcntl(second, fcntl.F_OFD_GETLK, record(fcntl.F_WRLCK, start, 1))
        kind, _, *bytes_held, _ = struct.unpack("hhqqi4x", found)
        return None if kind == fcntl.F_UNLCK else (kind, *bytes_held)

    fcntl.lockf(first, fcntl.LOCK_EX, 0, 10)
    fcntl.lockf(first, fcntl.LOCK_SH, 10, 20)
    assert list(map(holder, (9, 19, 20, 30))) == [
        None,
        (fcntl.F_WRLCK, 10, 10),
        (fcntl.F_RDLCK, 20, 10),
        (fcntl.F_WRLCK, 30, 0),
    ]
    fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(os.open(a / "f", os.O_RDONLY))
    assert holder(30) is None
    fcntl.fcntl(first, fcntl.F_OFD_SETLK, record(fcntl.F_WRLCK, 0, 0))
    os.close(os.dup(first))
    assert holder(30)
    os.close(first)
    fcntl.lockf(second, fcntl.LOCK_EX)


def a_wait_for_a_lock_ends_with_a_signal_or_the_holder(a, b):
    def ring(*_):
        raise OSError(errno.ETIME, "the alarm")

    (a / "f").touch()
    signal.signal(signal.SIGALRM, ring)
    for lock in (fcntl.flock, fcntl.lockf):
        ready, tell = os.pipe()
        if not (holder := os.fork()):
            lock(os.open(a / "f", os.O_RDWR), fcntl.LOCK_EX)
            os.write(tell, b"!")
            signal.pause()
        os.read(ready, 1)
        fd = os.open(b / "f", os.O_RDWR)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        fails(errno.ETIME, lock, fd, fcntl.LOCK_EX)
        os.kill(holder, signal.SIGKILL)
        lock(fd, fcntl.LOCK_EX)
        os.close(fd)


def a_flock_is_free_as_soon_as_its_file_is_closed(a, b):
    (a / "f").touch()
    for view in (a, b) * 100:
        fd = os.open(view / "f", os.O_RDONLY)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(fd)


if __name__ == "__main__":
    main(
        [
            cached_names_and_attributes_follow_every_change,
            renames_refuse_and_exchange,
            any_bytes_make_a_name_and_limits_give_their_errno,
            a_removed_directory_or_pipe_still_answers_fstat,
            extended_attributes_keep_their_rules,
            acls_grant_mask_and_are_inherited,
            a_write_by_a_stranger_clears_setuid,
            a_write_clears_privileges_that_another_mount_set_after_the_open,
            a_dirty_mapping_does_not_undo_a_truncate,
            holes_are_punched_found_and_not_counted,
            copies_read_what_the_other_mount_wrote,
            mappings_see_each_other_at_msync_and_close,
            programs_run_and_are_replaced,
            direct_and_synchronous_files_work,
            asynchronous_reads_and_writes_work,
            the_pieces_of_an_asynchronous_append_keep_their_order,
            record_locks_split_report_and_go_with_any_close,
            a_wait_for_a_lock_ends_with_a_signal_or_the_holder,
            a_flock_is_free_as_soon_as_its_file_is_closed,
        ]
    )
