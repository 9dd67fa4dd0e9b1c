"""Paths under the mount point."""

import errno
import multiprocessing
import os
import pickle
import stat

import fsspec
import pytest
import safetensors.torch
import sheenfs
import torch
import torch.distributed.checkpoint as dcp
from lab import SHEEN, need, put, run
from sheenfs.torch import CheckpointReader, CheckpointWriter, Files, Records, load_safetensors


def link(target, path):
    run(["timeout", "30", "ln", "-s", target, path])


def read(client, path):
    """A file's bytes, which an open and a batch must agree on."""
    with client.open(path, "rb") as file:
        data = file.read()
    assert client.read_many([path]) == [data]
    return data


@pytest.fixture
def mounted(client, mount):
    """A client made from the mount. Nothing may land under the mount point's path from the root."""
    yield sheenfs.connect(mount)
    if client.exists(stray := f"/{mount.parts[1]}"):
        sheenfs._client.remove_tree(client, stray)
        pytest.fail(f"{stray} was made in the file system")


def test_every_call_takes_a_path_under_the_mount_point(client, mounted, mount, top):
    here = f"{mount}{top}"
    mounted.makedirs(f"{here}/a/b")
    mounted.makedirs(mount, exist_ok=True)
    mounted.set_layout(f"{here}/a", sheenfs.Layout(stripe_count=2))
    assert mounted.layout(f"{here}/a") == client.layout(f"{top}/a")
    put(mounted, f"{here}/a/new", b"data")
    mounted.rename(f"{top}/a/new", f"{here}/a/f")
    assert mounted.listdir(mount) == client.listdir("/")
    assert sorted(mounted.stat_dir(f"{here}/a")) == ["b", "f"]
    for path in (
        f"{here}/a/f",
        mount / top[1:] / "a/f",
        os.fsencode(f"{here}/a/f"),
        f"/{mount.parent}/.//{mount.name}{top}/a/./b/../f",
        f"{here}/../../{mount.name}{top}/a/f",
        f"{mount.parent}/c/../{mount.name}{top}/a/f",
        f"{top}/a/f",
        f"{top[1:]}/a/f",
    ):
        assert read(mounted, path) == b"data", path
    for path in (f"{mount}2{top}/a/f", f"{mount}/..{top}/a/f", f"{here}/a/f/../f", f"{here}/a/f"[1:]):
        assert not mounted.exists(path), path
    assert isinstance(mounted.read_many([mount], return_exceptions=True)[0], IsADirectoryError)
    with pytest.raises(FileNotFoundError) as raised:
        mounted.stat(f"{here}/none")
    assert raised.value.filename == f"{here}/none"
    mounted.remove(f"{here}/a/f")
    mounted.rmdir(f"{here}/a/b")
    assert client.listdir(f"{top}/a") == []


def test_links_that_work_in_the_mount(client, mounted, mount, top, tmp_path):
    here = f"{mount}{top}"
    client.mkdir(f"{top}/d")
    put(client, f"{top}/d/f", b"data")
    os.symlink(here, tmp_path / "alias")
    for name, target in {
        "file": f"{here}/d/f",
        "directory": f"{here}/d",
        "chain": f"{here}/directory/f",
        "round": f"../../{mount.name}{top}/d/f",
        "host": f"{tmp_path}/alias/d/f",
        "rooted": f"{top}/d/f",
        "dangling": f"{here}/d/new",
        "loop": f"{here}/loop",
    }.items():
        link(target, f"{here}/{name}")
    for start in (here, top):
        for name in ("file", "directory/f", "directory/../d/f", "chain", "round", "host", "rooted"):
            assert read(mounted, f"{start}/{name}") == b"data", name
    assert mounted.readlink(f"{here}/file") == f"{here}/d/f"
    assert stat.S_ISLNK(mounted.stat(f"{here}/file", follow_symlinks=False).st_mode)
    put(mounted, f"{here}/dangling", b"new")
    assert read(client, f"{top}/d/new") == b"new"
    with pytest.raises(OSError, match="too many levels"):
        mounted.stat(f"{here}/loop")


def test_a_mount_is_found_from_below_and_through_the_hosts_links(client, mounted, mount, top, tmp_path):
    client.mkdir(f"{top}/d")
    put(client, f"{top}/d/f", b"data")
    os.symlink(f"{mount}{top}", alias := tmp_path / "alias")
    os.symlink("alias/d/f", tmp_path / "f")
    for own in (mounted, sheenfs.connect(f"{mount}{top}/d"), sheenfs.connect(alias / "d")):
        own.makedirs(alias, exist_ok=True)
        for path in (
            alias / "d/f",
            tmp_path / "f",
            f"{alias}/..{top}/d/f",
            f"{mount}{top}/d/f",
            f"{top}/d/f",
        ):
            assert read(own, path) == b"data", path
        with pytest.raises(OSError, match="symbolic links"):
            own.remove(tmp_path / "f")
    alias.unlink()
    assert read(own, alias / "d/f") == b"data"


def test_a_mount_of_a_subdirectory(cluster, client, mounted, top):
    client.mkdir(f"{top}/d")
    put(client, f"{top}/outside", b"outside")
    with cluster.mounted("--subdir", f"{top}/d", name=f"a space {top[1:]}") as mount:
        own = sheenfs.connect(mount)
        put(own, mount / "f", b"old")
        link(mount / "f", mount / "link")
        assert read(mounted, mount / "link") == b"old"
    client.rename(f"{top}/d", f"{top}/moved")
    assert read(own, mount / "link") == read(own, f"{top}/moved/f") == b"old"
    assert own.exists(f"{top}/outside") and not own.exists(mount / "../outside")
    run([SHEEN, "snapshot", "create", cluster.config, "s"])
    try:
        put(own, mount / "f", b"new")
        assert own.listdir(mount / ".snapshots") == ["s"]
        assert sorted(own.listdir(mount / ".snapshots/s")) == ["f", "link"]
        assert read(own, mount / ".snapshots/s/f") == b"old"
        assert read(own, mount / ".snapshots/s/../../f") == b"new"
    finally:
        run([SHEEN, "snapshot", "delete", cluster.config, "s"])


def test_an_ambiguous_path_is_refused(client, mounted, mount, top):
    path = f"{mount}{top}/f"
    put(client, f"{top}/f", b"in the mount")
    link(path, f"{mount}{top}/link")
    fs = fsspec.filesystem("sheen", cluster=mount)
    client.makedirs(mount.parent)
    try:
        assert read(mounted, path) == b"in the mount"
        client.makedirs(f"{mount}{top}")
        put(client, path, b"from the root")
        for call in (
            lambda: mounted.exists(path),
            lambda: mounted.open(path, "wb"),
            lambda: mounted.makedirs(path, exist_ok=True),
            lambda: mounted.rename(f"{top}/f", path),
            lambda: mounted.read_many([path]),
            lambda: mounted.read_many_into([f"{top}/link"], [bytearray(99)]),
            lambda: fs.glob(f"{path}/*"),
        ):
            with pytest.raises(OSError, match=f'ambiguous.*"{top}/f" in the mount.*"{path}" from') as raised:
                call()
            assert raised.value.errno == errno.EINVAL
        assert fs.find(top) == [f"{top}/f", f"{top}/link"]
        assert read(mounted, f"{top}/f") == b"in the mount" and read(mounted, path[1:]) == b"from the root"
        mounted.rename(str(mount)[1:], f"{top}/stranded")
        assert read(mounted, path) == b"in the mount"
    finally:
        sheenfs._client.remove_tree(client, f"/{mount.parts[1]}")


def test_a_directory_that_is_mounted_on_its_own_path_is_not_ambiguous(cluster, client, top):
    need("FUSE", cluster.can_mount())
    client.makedirs(path := cluster.folder / top[1:])
    try:
        with cluster.mounted("--subdir", path, name=path.name):
            put(sheenfs.connect(path), path / "f", b"data")
        assert read(client, path / "f") == b"data"
    finally:
        sheenfs._client.remove_tree(client, f"/{path.parts[1]}")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_know_the_mount_point(client, mounted, mount, top, method):
    put(client, f"{top}/f", b"data")
    with mounted.open(f"{mount}{top}/f", "rb") as file:
        assert pickle.loads(pickle.dumps(file)).read() == b"data"
    pool = multiprocessing.get_context(method).Pool(1)
    try:
        assert pool.apply_async(mounted.read_many, [[f"{mount}{top}/f"]]).get(120) == [b"data"]
    finally:
        pool.close()
        pool.join()


def test_urls(client, mounted, mount, top, monkeypatch):
    import sheenfs.webdataset  # noqa: F401
    import webdataset

    monkeypatch.setenv("SHEEN_CLUSTER", str(mount))
    here = f"{mount}{top}"
    with fsspec.open(f"sheen://{here}/a/f", "wb") as file:
        file.write(b"data")
    fs = fsspec.filesystem("sheen")
    fs.copy(f"{here}/a", f"{top}/b", recursive=True)
    fs.mv(f"{top}/b", f"{here}/c/d")
    for start in (here, top):
        files = [f"{start}/a/f", f"{start}/c/d/f"]
        assert fs.find(start) == fs.glob(f"sheen://{start}/**/f") == files
        assert fs.ls(os.fsencode(f"{start}/a"), detail=False) == files[:1]
        assert next(fs.walk(start)) == (start, ["a", "c"], [])
        assert fs.cat(files) == dict.fromkeys(files, b"data")
    fs.rm(f"{here}/c", recursive=True)
    with webdataset.TarWriter(f"sheen://{here}/0.tar") as writer:
        writer.write({"__key__": "k", "cls": 7})
    assert [
        one["cls"] for one in webdataset.WebDataset(f"sheen:/{here}/0.tar", shardshuffle=False).decode()
    ] == [7]
    assert sorted(client.listdir(top)) == ["0.tar", "a"]


@pytest.mark.filterwarnings("error:the checkpoint is saved")
def test_datasets_and_weights(cluster, client, mounted, mount, top):
    here = f"{mount}{top}"
    client.mkdir(f"{top}/set")
    put(client, f"{top}/w", data := safetensors.torch.save({"t": torch.ones(9)}))
    link(f"{here}/w", f"{here}/set/w")
    for dataset in (Files(mounted, f"{here}/set"), Records(mounted, f"{here}/set/w", len(data))):
        assert dataset[0].path == f"{here}/set/w" and bytes(dataset[0].data) == data
    assert load_safetensors(mounted, f"{here}/set/w")["t"].all()

    def save_and_load(writer, saved, loaded):
        dcp.save({"n": saved}, storage_writer=CheckpointWriter(writer, saved))
        dcp.load(state := {"n": ""}, storage_reader=CheckpointReader(client, loaded))
        assert state == {"n": saved}

    save_and_load(mounted, f"{here}/run/latest", f"{top}/run/latest")
    save_and_load(mounted, f"{top[1:]}/run/latest", f"{top}/run/latest")
    with cluster.mounted("--subdir", f"{top}/run", name=top[1:]) as own:
        save_and_load(sheenfs.connect(own), str(own), f"{top}/run")
