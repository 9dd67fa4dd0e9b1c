"""Files, buffers, batches and names."""

import errno
import os
import random
import stat
import sys

import numpy as np
import pytest
import sheenfs
import torch
from lab import MIB, SHEEN, noise, put, run
from sheenfs import Layout, Range


def outcome(call, file):
    try:
        return call(file)
    except (OSError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize("mode", ["rb", "wb", "ab", "r+b", "w+b", "a+b"])
def test_a_file_behaves_as_a_local_one(client, top, tmp_path, mode):
    for seed, scale in enumerate([300, 100_000, 6 * MIB]):
        dice, start = random.Random(seed), noise(seed, scale)
        put(client, f"{top}/f", start)
        (tmp_path / "f").write_bytes(start)
        with client.open(f"{top}/f", mode) as ours, (tmp_path / "f").open(mode, buffering=0) as theirs:
            for _ in range(60):
                size, whence = dice.randrange(scale), dice.randrange(3)
                data, offset = dice.randbytes(size), dice.randrange(-scale // 4, scale)
                call = dice.choice(
                    [
                        lambda file, size=size: file.read(size),
                        lambda file: file.read(),
                        lambda file, size=size: (file.readinto(into := bytearray(b"?" * size)), into),
                        lambda file: file.readline(500),
                        lambda file, data=data: file.write(data),
                        lambda file, where=(offset, whence): file.seek(*where),
                        lambda file, size=size: file.truncate(size),
                        lambda file: (file.readable(), file.writable(), file.seekable()),
                    ]
                )
                same = outcome(call, ours) == outcome(call, theirs)
                assert same and ours.tell() == theirs.tell(), seed
        same = client.read_many([f"{top}/f"]) == [(tmp_path / "f").read_bytes()]
        assert same


def test_text(client, top):
    with client.open(f"{top}/t", "w", encoding="utf-16", newline="\r\n") as file:
        file.writelines(f"línea {number}\n" for number in range(3000))
    with pytest.raises(LookupError):
        client.open(f"{top}/t", "w", encoding="no such")
    with client.open(f"{top}/t", encoding="utf-16") as file:
        assert list(file) == [f"línea {number}\n" for number in range(3000)]
        assert (file.mode, file.name) == ("r", f"{top}/t")


@pytest.mark.parametrize("mode", ["", "b", "rw", "rbb", "rbt", "rq"])
def test_a_bad_mode_is_refused(client, top, mode):
    with pytest.raises(ValueError, match="invalid mode"):
        client.open(f"{top}/f", mode)


def test_a_closed_file_refuses_everything(client, top):
    file = client.open(f"{top}/f", "w+b")
    file.close()
    file.close()
    calls = {"read": [], "readinto": [bytearray(1)], "write": [b"x"], "seek": [0], "tell": [], "flush": []}
    for name, arguments in (calls | {"truncate": [], "sync": [], "read_ranges_into": [[], []]}).items():
        with pytest.raises(ValueError, match="closed file"):
            getattr(file, name)(*arguments)


def test_any_writable_buffer_is_filled_in_place(client, top):
    put(client, f"{top}/f", data := noise(1, 5 * MIB + 8))
    tensor = torch.zeros(MIB, 3, dtype=torch.bfloat16, requires_grad=True)
    buffers = [bytearray(7), np.zeros((4, 5), ">f2"), np.zeros(3, [("Offset", "i4")]), np.zeros((0, 3))]
    buffers += [np.zeros((), "f8"), torch.zeros((), dtype=torch.int64), torch.zeros(0), tensor[1:]]
    with client.open(f"{top}/f", "rb") as file:
        counts = file.read_ranges_into([3] * len(buffers), buffers)
        assert counts == [7, 40, 12, 0, 8, 8, 0, len(data) - 3] and file.tell() == 0
    for buffer, count in zip(buffers, counts, strict=True):
        same = sheenfs._values.byte_view(buffer, writable=False)[:count] == data[3 : 3 + count]
        assert same
    assert not tensor[0].any()


@pytest.mark.parametrize(
    "buffer, error, cause",
    [
        (b"read-only", TypeError, "read-only"),
        (np.frombuffer(bytes(64), "u1"), TypeError, "read-only"),
        (np.zeros(64, "u1")[::2], ValueError, "strided"),
        (np.zeros((8, 8), "u1", order="F"), ValueError, "strided"),
        (torch.zeros(8, 8).T, ValueError, "strided"),
        (torch.zeros(8, device="meta"), ValueError, "not in CPU memory"),
        (np.empty(8, object), TypeError, "Python objects"),
        ("text", TypeError, "bytes-like"),
    ],
    ids=range(8),
)
def test_a_bad_buffer_is_refused(client, top, buffer, error, cause):
    put(client, f"{top}/f", b"12345678")
    with client.open(f"{top}/f", "rb") as file:
        for read in (file.readinto, lambda buffer: client.read_many_into([f"{top}/f"], [buffer])):
            with pytest.raises(error, match=cause):
                read(buffer)


@pytest.mark.parametrize("size", [10, 200_000])
def test_buffers_that_are_too_small_or_overlap_are_refused(client, top, size):
    put(client, path := f"{top}/f", bytes(size))
    for wanted in (path, Range(path, 5, size)):
        with pytest.raises(ValueError, match=f"{path}.*has {size - 1} bytes, and {size} are"):
            client.read_many_into([wanted], [bytearray(size - 1)])
    view = memoryview(bytearray(2 * size))
    with pytest.raises(ValueError, match="overlap"):
        client.read_many_into([path, path], [view[size - 1 :], view[:size]])
    with pytest.raises(ValueError, match="2 reads, and 1 buffers"):
        client.read_many_into([path, path], [view])
    with pytest.raises(ValueError, match="offset -1"):
        client.read_many([Range(path, -1)])


def test_a_batch_reads_every_kind_of_file_and_names_the_missing_one(client, top):
    files = {
        f"{top}/{size}": noise(size, size) for size in (0, 1, 64 << 10, 110 << 10, 3 * MIB + 1, 65 * MIB)
    }
    for path, data in files.items():
        put(client, path, data)
    with client.open(f"{top}/sparse", "wb") as sparse:
        sparse.seek(5 * MIB)
        sparse.write(b"end")
    files[f"{top}/sparse"], files[f"{top}/open"] = bytes(5 * MIB) + b"end", noise(1, 99_000)
    with client.open(f"{top}/open", "wb") as unsynced:
        unsynced.write(files[f"{top}/open"])
        same = client.read_many(files) == list(files.values())
        assert same
        buffers = [bytearray(b"?" * 2 * MIB) for _ in files]
        counts = client.read_many_into([Range(path, 70, 2 * MIB) for path in files], buffers)
    for buffer, count, data in zip(buffers, counts, files.values(), strict=True):
        same = buffer[:count] == data[70 : 70 + 2 * MIB]
        assert same

    wanted = [f"{top}/1"] * 1500 + [f"{top}/gone", top, f"{top}/0"]
    with pytest.raises(FileNotFoundError, match="gone") as raised:
        client.read_many(wanted)
    assert raised.value.filename == f"{top}/gone"
    outcomes = client.read_many(wanted, return_exceptions=True)
    assert list(map(type, outcomes[1499:])) == [bytes, FileNotFoundError, IsADirectoryError, bytes]


def test_names_and_their_errors(client, top):
    odd = os.fsencode(top) + b"/d/e/\xff \n"
    client.makedirs(f"{top}/d/e/")
    client.makedirs(f"{top}/d/e", exist_ok=True)
    put(client, odd, b"abc")
    assert client.listdir(f"{top}/d/e") == ["\udcff \n"] == list(client.stat_dir(f"{top}/d/e"))
    for error, call in [
        (FileExistsError, lambda: client.open(odd, "xb")),
        (FileExistsError, lambda: client.makedirs(odd, exist_ok=True)),
        (FileExistsError, lambda: client.mkdir("/")),
        (FileExistsError, lambda: client.rename(odd, f"{top}/d", replace=False)),
        (FileNotFoundError, lambda: client.open(f"{top}/none/f", "wb")),
        (FileNotFoundError, lambda: client.stat("")),
        (IsADirectoryError, lambda: client.open(top, "rb")),
        (NotADirectoryError, lambda: client.listdir(odd)),
        (ValueError, lambda: client.stat("a\0b")),
    ]:
        with pytest.raises(error):
            call()
    with pytest.raises(OSError) as raised:
        client.rmdir(f"{top}/d")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOTEMPTY, f"{top}/d")


def test_layouts(client, top):
    client.set_layout(top, Layout(stripe_count=2, stripe_size=128 << 10))
    assert client.layout(top) == Layout(stripe_count=2, stripe_size=128 << 10, small_limit=0)
    put(client, f"{top}/f", b"x", layout=Layout(osts=[3, 1, 0]))
    expected = Layout(stripe_count=3, stripe_size=128 << 10, first_ost=3, osts=(3, 1, 0), small_limit=0)
    assert client.layout(f"{top}/f") == expected
    for bad, cause in [({"stripe_size": 5}, "multiple of 64 KiB"), ({"stripe_count": -2}, "no stripe count")]:
        with pytest.raises(OSError, match=cause):
            client.open(f"{top}/g", "wb", layout=Layout(**bad))


def test_a_mount_point_connects_and_shows_the_same_files(mount, top, monkeypatch):
    monkeypatch.setenv("SHEEN_CLUSTER", str(mount))
    client, before = sheenfs.connect(), os.umask(0o027)
    try:
        file = client.open(f"{top}/f", "wb")
    finally:
        os.umask(before)
    file.write(b"not synced")
    shown = run(
        ["timeout", "30", "sh", "-c", "cat f; ln -s f l; stat -c ' %i %a %.9Y' f"], cwd=f"{mount}{top}"
    )
    ours = client.stat(f"{top}/l")
    assert (
        shown.stdout
        == f"not synced {ours.st_ino} 640 {ours.st_mtime_ns // 10**9}.{ours.st_mtime_ns % 10**9:09}\n"
    )
    assert stat.S_ISLNK(client.stat(f"{top}/l", follow_symlinks=False).st_mode)
    assert client.read_many([f"{top}/l"]) == [b"not synced"]


def test_a_snapshot_is_read_like_any_directory(cluster, client, top):
    put(client, f"{top}/f", old := noise(1, 200_000))
    run([SHEEN, "snapshot", "create", cluster.config, "s"])
    put(client, f"{top}/f", noise(2, 200_000))
    same = client.read_many([f"/.snapshots/s{top}/f"]) == [old]
    run([SHEEN, "snapshot", "delete", cluster.config, "s"])
    assert same


def test_what_is_no_cluster_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("SHEEN_CLUSTER", raising=False)
    (tmp_path / "bad.toml").write_text("mgs = 5")
    for cluster, error, cause in [
        (None, ValueError, "SHEEN_CLUSTER"),
        (tmp_path, ValueError, "neither"),
        (tmp_path / "none.toml", FileNotFoundError, "none.toml"),
        (tmp_path / "bad.toml", ValueError, "bad.toml:1: expected a NID"),
    ]:
        with pytest.raises(error, match=cause):
            sheenfs.connect(cluster)


def test_the_stubs_match_the_module(tmp_path):
    run([sys.executable, "-m", "mypy.stubtest", "sheenfs._native"], cwd=tmp_path)


def test_write_many_makes_and_replaces_files_of_any_size(client, top):
    client.makedirs(f"{top}/a/b")
    put(client, f"{top}/a/old", noise(1, MIB))
    sizes = {"a/old": 10, "empty": 0, "a/b/medium": 300_000, "long": 33 * MIB}
    files = {f"{top}/{name}": noise(size, size) for name, size in sizes.items()}
    files |= {f"{top}/a/b/{number}": np.full(number, number) for number in range(600)}
    repeated = [(f"{top}/twice", b"first"), (f"{top}/a/../twice", bytearray(b"last"))]
    assert client.write_many(iter([*files.items(), *repeated])) == [None] * (len(files) + 2)
    same = client.read_many(files) == [bytes(data) for data in files.values()]
    assert same and client.read_many([f"{top}/twice"]) == [b"last"]
    put(client, f"{top}/plain", b"")
    assert client.stat(f"{top}/empty").st_mode == client.stat(f"{top}/plain").st_mode


def test_each_file_of_a_batch_has_its_own_outcome(client, top):
    client.mkdir(f"{top}/d")
    names = [f"{top}/{name}" for name in ("none/f", "f", "d", "x" * 300, "g")]
    failures = [errno.ENOENT, None, errno.EISDIR, errno.ENAMETOOLONG, None]
    written = client.write_many(dict.fromkeys(names, b"data"), return_exceptions=True)
    assert sorted(client.listdir(top)) == ["d", "f", "g"]
    for outcomes in (written, client.remove_many(names, return_exceptions=True)):
        assert [error and error.errno for error in outcomes] == failures
        assert all(error.filename == name for error, name in zip(outcomes, names, strict=True) if error)
    assert client.listdir(top) == ["d"]
    with pytest.raises(FileNotFoundError):
        client.write_many([(names[0], b""), (names[1], b"")])
    with pytest.raises(FileNotFoundError):
        client.remove_many([names[1], names[1]])
    with pytest.raises(TypeError):
        client.remove_many(names[1])


def test_of_several_names_of_a_file_the_last_in_a_batch_counts(client, mount, top):
    def reusing(names):
        data = bytearray()
        for number, name in enumerate(names):
            data[:] = bytes([number]) * (9 - number) * 1000
            yield f"{top}/{name}", data

    here = mount / top.lstrip("/")
    put(client, f"{top}/old", b"")
    run(["timeout", "30", "ln", here / "old", here / "hard"])
    run(["timeout", "30", "ln", "-s", "new", here / "soft"])
    client.write_many(reusing(["hard", "soft", "new", "old"]))
    assert client.read_many([f"{top}/soft", f"{top}/hard"]) == [b"\2" * 7000, b"\3" * 6000]
