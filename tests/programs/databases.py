#!/usr/bin/env python3
"""SQLite, LMDB and numpy.memmap, each used from two mounts at once.

    databases.py A B [CASE ...]

Every case passes on a local directory given twice.
"""

import fcntl
import os
import sqlite3

import lmdb
import numpy
from two_mounts import KIB, MIB, main
from wrong_answers import FORK, gather, same

TRANSFERS = 60


def transfers_keep_their_sum(a, b, journal):
    """Each mount has a writer that moves money, and a reader that adds it up."""

    def connect(view):
        db = sqlite3.connect(view / "db", isolation_level=None, timeout=60)
        db.execute("pragma wal_autocheckpoint=40")
        return db

    db = connect(a)
    same(db.execute(f"pragma journal_mode={journal}").fetchone(), (journal,), "the mode")
    db.executescript("create table accounts(id primary key, money, pad); create table log(pad)")
    db.executemany("insert into accounts values(?, 100, randomblob(3000))", [(n,) for n in range(10)])
    db.close()

    def write(view):
        db = connect(view)
        for number in range(TRANSFERS):
            db.execute("begin immediate")
            db.execute("update accounts set money = money - 7 where id = ?", (number % 10,))
            db.execute("update accounts set money = money + 7 where id = ?", (number * 3 % 7,))
            db.execute("insert into log values(randomblob(2000))")
            db.execute("commit")
        db.close()

    def read(view):
        db = connect(view)
        sums = {db.execute("select sum(money) from accounts").fetchone()[0] for _ in range(TRANSFERS)}
        db.close()
        return sums

    sums = gather(lambda: read(a), lambda: read(b), lambda: write(a), lambda: write(b))[:2]
    db = connect(b)
    found = [
        db.execute(query).fetchone()[0] for query in ("select count(*) from log", "pragma integrity_check")
    ]
    same((sums, found), ([{1000}, {1000}], [2 * TRANSFERS, "ok"]), "the sums, the rows and the check")


def sqlite_with_a_write_ahead_log(a, b):
    transfers_keep_their_sum(a, b, "wal")


def sqlite_with_a_rollback_journal(a, b):
    transfers_keep_their_sum(a, b, "delete")


def value(number):
    return bytes([number % 256]) * (20 * KIB + number)


def add_next(env):
    with env.begin(write=True) as transaction:
        number = transaction.stat()["entries"]
        transaction.put(b"%05d" % number, value(number))


def entries(env):
    with env.begin() as transaction:
        values = [data for _, data in transaction.cursor()]
    assert values == [value(number) for number in range(len(values))]
    return len(values)


def lmdb_sees_each_commit_of_the_other_mount(a, b):
    """Both keep it open, and take turns by means that the file system does not see."""
    turns = [FORK.Semaphore(1), FORK.Semaphore(0)]

    def work(view, own):
        env = None
        for number in range(own, 40, 2):
            assert turns[own].acquire(timeout=60)
            env = env or lmdb.open(str(view / "db"), map_size=64 * MIB)
            same(entries(env), number, "entries")
            add_next(env)
            turns[1 - own].release()

    gather(lambda: work(a, 0), lambda: work(b, 1))


def lmdb_keeps_a_readers_snapshot_while_the_other_mount_commits(a, b):
    opened = FORK.Barrier(2)
    lmdb.open(str(a / "db")).close()

    def write():
        env = lmdb.open(str(a / "db"), map_size=64 * MIB)
        opened.wait()
        for _ in range(60):
            add_next(env)

    def read():
        env = lmdb.open(str(b / "db"), map_size=64 * MIB, readonly=True)
        opened.wait()
        while entries(env) < 60:
            pass

    gather(write, read)


def lmdb_keeps_the_commits_of_writers_that_share_a_lock_file(a, b):
    lmdb.open(str(a / "db")).close()

    def write(view, **options):
        env = lmdb.open(str(view / "db"), map_size=64 * MIB, **options)
        lock = os.open(view / "lock", os.O_RDWR | os.O_CREAT)
        for _ in range(20):
            fcntl.flock(lock, fcntl.LOCK_EX)
            add_next(env)
            fcntl.flock(lock, fcntl.LOCK_UN)

    for options in ({}, {"lock": False}, {"writemap": True}):
        gather(lambda o=options: write(a, **o), lambda o=options: write(b, **o))
    same(entries(lmdb.open(str(b / "db"))), 120, "entries")


def ranks_fill_interleaved_rows_of_a_memmap(a, b):
    for shape in [(40, 33), (3000, 333)]:
        expected = numpy.arange(shape[0] * shape[1]).reshape(shape)
        numpy.memmap(a / "array", expected.dtype, "w+", shape=shape).flush()

        def fill(view, rank, expected=expected):
            array = numpy.memmap(view / "array", expected.dtype, "r+", shape=expected.shape)
            array[rank::4] = expected[rank::4]
            if rank < 2:
                array.flush()

        gather(*(lambda rank=rank: fill((a, b)[rank % 2], rank) for rank in range(4)))
        found = numpy.fromfile(b / "array", expected.dtype).reshape(shape)
        same(int((found != expected).sum()), 0, "wrong numbers")


CASES = [
    sqlite_with_a_write_ahead_log,
    sqlite_with_a_rollback_journal,
    lmdb_sees_each_commit_of_the_other_mount,
    lmdb_keeps_a_readers_snapshot_while_the_other_mount_commits,
    lmdb_keeps_the_commits_of_writers_that_share_a_lock_file,
    ranks_fill_interleaved_rows_of_a_memmap,
]

if __name__ == "__main__":
    main(CASES)
