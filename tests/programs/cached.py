#!/usr/bin/env python3
"""One mount's kernel caches names, attributes and ACLs, and shows each change that has returned on another.

    cached.py A B [CASE ...]

A and B are two mounts of one file system. CACHED_ROUNDS sets how often each race runs. It needs root.
"""

import os
import random
import struct
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from two_mounts import main, together
from wrong_answers import FORK, LIBC, same, sh

ROUNDS = int(os.environ.get("CACHED_ROUNDS", "150"))
USER = 4242
AT_FDCWD, EXCHANGE = -100, 2


@contextmanager
def as_stranger():
    os.setegid(USER), os.seteuid(USER)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(0)


def readable(path):
    with as_stranger():
        return os.access(path, os.R_OK, effective_ids=True)


@contextmanager
def meanwhile(look, pause, count=1):
    """Other processes keep calling `look`, so that answers are on their way to the kernel."""
    done = FORK.Value("b", False, lock=False)

    def keep_looking():
        os.setgid(USER), os.setuid(USER)
        while not done.value:
            with suppress(OSError):
                look()
            time.sleep(pause)

    lookers = [FORK.Process(target=keep_looking) for _ in range(count)]
    for looker in lookers:
        looker.start()
    try:
        yield
    finally:
        done.value = True
        for looker in lookers:
            looker.join(30)


def races(a, b):
    """Each round has a new directory with a file `f`, as A's absolute and B's relative path. B's kernel has just cached them.

    Other processes keep answers about them on their way to that kernel. Nothing would be lent of what had changed before.
    """
    os.chdir(b)
    current = FORK.Value("q", 0, lock=False)

    def look():
        os.access(f"{current.value}/f", os.R_OK), os.stat(f"{current.value + 1}/f")

    with meanwhile(look, pause=0.0001, count=2):
        for number in range(ROUNDS):
            here, there = a / str(number), Path(str(number))
            (a / "next").mkdir()
            (a / "next/f").write_bytes(b"old")
            (a / "next").rename(here)
            current.value = number
            assert readable(there / "f") and (there / "f").stat().st_size == 3
            yield number, here, there
            for path in here.iterdir():
                path.unlink()
            here.rmdir()
            assert not there.exists(), f"round {number}"


def stat_shows_each_change(a, b):
    def append(path):
        with path.open("ab") as file:
            file.write(b"more")

    changes = [
        lambda path: path.chmod(0o604),
        lambda path: os.chown(path, 7, 8),
        lambda path: os.utime(path, (1, 2)),
        lambda path: os.truncate(path, 1),
        lambda path: os.link(path, path.with_name("g")),
        lambda path: path.write_bytes(bytes(70_000)),
        append,
    ]
    for number, here, there in races(a, b):
        changes[number % len(changes)](here / "f")
        for made, seen in ((here / "f", there / "f"), (here, there)):
            theirs, ours = seen.stat(), made.stat()
            assert theirs[:2] + theirs[3:] == ours[:2] + ours[3:], f"round {number}: {theirs} is not {ours}"
            assert theirs.st_ctime_ns == ours.st_ctime_ns


def open_and_listings_show_each_change_of_names(a, b):
    for number, here, there in races(a, b):
        (here / "g").write_bytes(b"newer")
        if number % 3 == 0:
            (here / "g").rename(here / "f")
        elif number % 3 == 1:
            (here / "f").unlink()
        else:
            (here / "f").rename(here / "h")
        names = sorted(os.listdir(here))
        assert [name for name in "fgh" if (there / name).exists()] == names, f"round {number}"
        assert sorted(os.listdir(there)) == names
        assert all((there / name).read_bytes() == (here / name).read_bytes() for name in names)


def names_that_are_written_behind_show_at_once(a, b):
    # Nobody else looks, so each new directory is delegated to A while B's kernel has its name.
    for number in range(ROUNDS):
        (a / "next").mkdir()
        (a / "next/f").write_bytes(b"old")
        here = (a / "next").rename(a / str(number))
        there = os.open(b / str(number), os.O_RDONLY)
        assert os.stat("f", dir_fd=there).st_size == 3
        (here / "f").unlink()
        if number % 2:
            (here / "f").mkdir()
            assert os.stat("f", dir_fd=there)[:2] == (here / "f").stat()[:2], f"round {number}"
            (here / "f").rmdir()
        assert not os.access("f", os.F_OK, dir_fd=there), f"round {number}"
        os.close(there)
        here.rmdir()


def an_exchange_shows_in_every_way(a, b):
    """It is cheap enough for a million rounds. A directory's turn comes when B may cache it again."""
    folders = []
    for number in range(min(ROUNDS, 512)):
        (a / str(number)).mkdir()
        files = []
        for name, data, mode in (("f", b"1", 0o644), ("g", b"22", 0o600)):
            path = a / str(number) / name
            path.touch(mode), path.write_bytes(data)
            files.append({"inode": path.stat().st_ino, "data": data, "mode": mode})
        folders.append(files)
    os.chdir(b)

    def by_stat(path, file):
        found = path.stat()
        return (found.st_mode & 0o777, found.st_size) == (file["mode"], len(file["data"]))

    ways = [
        by_stat,
        lambda path, file: path.read_bytes() == file["data"],
        lambda path, file: (
            {entry.name: entry.inode() for entry in os.scandir(path.parent)}["f"] == file["inode"]
        ),
        lambda path, file: readable(path) == (file["mode"] == 0o644),
    ]
    rng, current = random.Random(ROUNDS), FORK.Value("q", 0, lock=False)
    with meanwhile(lambda: os.access(f"{current.value}/f", os.R_OK), pause=0.02):
        for number in range(ROUNDS):
            current.value = number % len(folders)
            files, there = folders[current.value], Path(f"{current.value}/f")
            names = (AT_FDCWD, bytes(a / there), AT_FDCWD, bytes(a / there.with_name("g")))
            assert by_stat(there, files[0]), f"round {number}"
            same(LIBC.renameat2(*names, EXCHANGE), 0, "an exchange")
            files.reverse()
            for way in rng.sample(range(len(ways)), len(ways)):
                assert ways[way](there, files[0]), f"round {number}, way {way}"


def a_directorys_times_follow_its_own_mounts_changes(a, _b):
    os.chdir(a)
    a = Path()
    changes = [((a / "d").mkdir, 3), ((a / "f").touch, 3), ((a / "d").rmdir, 2), ((a / "f").unlink, 2)]
    for number in range(ROUNDS * 4):
        call, links = changes[number % len(changes)]
        before = a.stat()
        call()
        after = a.stat()
        assert after.st_nlink == links and after.st_mtime_ns > before.st_mtime_ns, f"round {number}"

    def look():
        os.nice(19)
        a.stat()

    # After the first change the other process asks, and may take up its answer only after the second.
    with meanwhile(look, pause=0):
        for number in range(ROUNDS * 20):
            for name in "de":
                os.rmdir(name) if number % 2 else os.mkdir(name)
            assert a.stat().st_nlink == [4, 2][number % 2], f"round {number}"


def a_name_that_this_mount_has_moved_is_recalled_too(a, b):
    (a / "busy").mkdir()
    for number, _, there in races(a, b):
        # The other mount keeps changing this directory, so this one does not watch it.
        (there / "f").rename(b / "busy/f")
        (a / "busy/f").unlink()
        assert not (b / "busy/f").exists(), f"round {number}"


def permissions_show_each_change(a, b):
    def deny(path, others):
        entries = [(1, 7, -1), (2, 0, USER), (4, 5, -1), (16, 5, -1), (32, others, -1)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
        os.setxattr(path, "system.posix_acl_access", acl)

    changes = [
        lambda folder: (folder / "f").chmod(0o600),
        lambda folder: folder.chmod(0o700),
        lambda folder: deny(folder / "f", 4),
        lambda folder: deny(folder, 5),
    ]
    for number, here, there in races(a, b):
        changes[number % 4](here)
        assert not readable(there / "f"), f"round {number}"
        for path, mode in ((here, 0o755), (here / "f", 0o644)):
            with suppress(OSError):
                os.removexattr(path, "system.posix_acl_access")
            path.chmod(mode)
        assert readable(there / "f"), f"round {number}"


def a_supplementary_group_counts_while_others_lose_their_rights(a, b):
    (a / "f").write_bytes(b"data")
    os.chown(a / "f", 0, 77)
    os.chdir(b)
    done = FORK.Value("b", False, lock=False)

    def change():
        for number in range(ROUNDS * 4):
            (a / "f").chmod([0o640, 0o644][number % 2])
        done.value = True

    def read():
        os.setgroups([77]), os.setgid(USER), os.setuid(USER)
        while not done.value:
            assert Path("f").read_bytes() == b"data"

    together(change, read)


def working_directories_and_bind_mounts_survive_changes_nearby(a, b):
    for name in ("work", "point", "source"):
        (a / name).mkdir()
    (a / "source/f").touch()
    os.chdir(b / "work")
    script = f"""mount --bind {b}/source {b}/point
        for name in 1 2 3 4 5; do
            touch {a}/$name; ls -l {b} > /dev/null; mv {a}/$name {a}/moved; chmod 755 {a}/work {a}/point; rm {a}/moved
            test -e {b}/point/f
        done"""
    sh("unshare", "--mount", "sh", "-euc", script)
    assert os.getcwd() == str(b / "work")


def sheen_rm_leaves_no_name_in_its_own_kernel(a, b):
    (b / "tree/kept").mkdir(parents=True)
    (b / "tree/f").write_bytes(b"old")
    (b / "tree/f").stat()
    # A mount point keeps its directory from being removed.
    script = f"""mount -t tmpfs tmpfs {b}/tree/kept; test -e {b}/tree/f
        ! sheen rm -r {b}/tree; test ! -e {b}/tree/f; mountpoint {b}/tree/kept"""
    sh("unshare", "--mount", "sh", "-euc", script)


def mounts_that_change_the_same_names_do_not_keep_each_other_waiting(a, b):
    def churn(view):
        for number in range(ROUNDS):
            own = view / f"{os.getpid()}.{number}"
            own.touch()
            own.rename(view / "shared")
            with suppress(FileNotFoundError):
                (view / "shared").stat(), (view / "shared").unlink()

    # Waiting out a loan in each round would pass the case's deadline. The simulation counts such waits.
    together(*(lambda view=view: churn(view) for view in (a, b, a, b)))
    assert os.listdir(a) == os.listdir(b) == []


CASES = [
    stat_shows_each_change,
    open_and_listings_show_each_change_of_names,
    names_that_are_written_behind_show_at_once,
    an_exchange_shows_in_every_way,
    a_directorys_times_follow_its_own_mounts_changes,
    a_name_that_this_mount_has_moved_is_recalled_too,
    permissions_show_each_change,
    a_supplementary_group_counts_while_others_lose_their_rights,
    working_directories_and_bind_mounts_survive_changes_nearby,
    sheen_rm_leaves_no_name_in_its_own_kernel,
    mounts_that_change_the_same_names_do_not_keep_each_other_waiting,
]

if __name__ == "__main__":
    main(CASES)
