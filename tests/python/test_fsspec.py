"""fsspec's own test suite, and the libraries that build on it."""

import json

import fsspec
import pytest
from fsspec.tests import abstract
from lab import SHEEN, run


@pytest.fixture
def fs(cluster, monkeypatch):
    monkeypatch.setenv("SHEEN_CLUSTER", str(cluster.config))
    return fsspec.filesystem("sheen")


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, cluster):
        return fsspec.filesystem("sheen", cluster=cluster.config)

    @pytest.fixture
    def fs_path(self, top):
        return top


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


def test_urls_and_ranges(fs, cluster, top):
    with fsspec.open(f"sheen://{top}/a/b.txt.gz", "wt", compression="infer", cluster=cluster.config) as file:
        file.write("text")
    with fsspec.open(f"sheen://{top}/a/b.txt.gz", "rt", compression="infer") as file:
        assert file.read() == "text"
    fs.pipe(path := f"{top}/f", data := b"0123456789")
    edges = [(None, None), (2, 5), (-3, None), (2, -2), (5, 2), (8, 99), (-99, 1)]
    expected = [data[start:end] for start, end in edges]
    assert [fs.cat_file(path, *edge) for edge in edges] == expected
    assert fs.cat_ranges([path] * len(edges), *map(list, zip(*edges, strict=True))) == expected
    assert fs.cat([path, f"{top}/none"], on_error="omit") == {path: data}
    assert isinstance(fs.cat_ranges([f"{top}/none"], 0, 1)[0], FileNotFoundError)


def test_moves_and_transactions(fs, top):
    fs.pipe({f"{top}/a/f": b"old", f"{top}/b/g": b"g"})
    inode = fs.info(f"{top}/a/f")["ino"]
    fs.mv(f"{top}/a", f"{top}/b", recursive=True)
    path = f"{top}/b/a/f"
    assert fs.info(path)["ino"] == inode
    with pytest.raises(OSError, match="same file"):
        fs.cp_file(path, f"{top}/b/a/../a/f")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe(path, b"lost")
        raise ZeroDivisionError
    with fs.transaction:
        fs.pipe(path, b"new")
        assert fs.cat(path) == b"old"
    assert fs.cat(top, recursive=True, on_error="omit") == {path: b"new", f"{top}/b/g": b"g"}


def test_removing_a_tree_follows_no_link(fs, mount, top):
    fs.pipe({f"{top}/keep/f": b"kept", f"{top}/go/d/f": b""})
    run(["timeout", "30", "ln", "-s", "../keep", f"{mount}{top}/go/link"])
    fs.rm(f"{top}/go", recursive=True, maxdepth=1)
    assert fs.find(top) == [f"{top}/go/d/f", f"{top}/keep/f"]
    run(["timeout", "30", "ln", "-s", "../keep", f"{mount}{top}/go/link"])
    assert fs.glob(f"{top}/**/f") == [f"{top}/go/d/f", f"{top}/keep/f"] and fs.isdir(f"{top}/go/link")
    fs.rm(f"{top}/go/**", recursive=True)
    assert fs.find(top) == [f"{top}/keep/f"]


def test_pyarrow_pandas_and_datasets(fs, top, tmp_path):
    import datasets
    import pandas
    import pyarrow
    import pyarrow.dataset
    import pyarrow.parquet

    table = pyarrow.table({"n": range(90_000), "part": [f"p{n % 3}" for n in range(90_000)]})
    url = f"sheen://{top}/set"
    pyarrow.parquet.write_to_dataset(table, url, partition_cols=["part"], filesystem=fs)
    assert fs.ls(url, detail=False) == [f"{top}/set/part=p{n}" for n in range(3)]
    for read in (
        pyarrow.dataset.dataset(f"{top}/set", filesystem=fs, partitioning="hive").to_table(),
        pyarrow.dataset.dataset(f"fsspec+{url}", partitioning="hive").to_table(),
        pyarrow.Table.from_pandas(pandas.read_parquet(url)),
    ):
        assert read.sort_by("n").to_pydict() == table.to_pydict()

    table.to_pandas().to_csv(f"sheen://{top}/t.csv", index=False)
    assert pandas.read_csv(f"sheen://{top}/t.csv").equals(table.to_pandas())
    for kind in (datasets.IterableDataset, datasets.Dataset):
        loaded = kind.from_parquet(
            f"{url}/part=p1/*.parquet", **{"cache_dir": tmp_path} if kind is datasets.Dataset else {}
        )
        assert [n for batch in loaded.iter(10_000) for n in batch["n"]] == list(range(1, 90_000, 3))
    loaded.save_to_disk(f"sheen://{top}/saved")
    assert datasets.load_from_disk(f"sheen://{top}/saved").to_dict() == loaded.to_dict()


def test_webdataset(fs, top):
    import sheenfs.webdataset  # noqa: F401
    import webdataset

    for shard in range(2):
        with webdataset.TarWriter(f"sheen://{top}/{shard}.tar") as writer:
            for number in range(50):
                writer.write({"__key__": f"{shard}-{number}", "cls": 50 * shard + number})
    samples = webdataset.WebDataset(f"sheen://{top}/{{0..1}}.tar", shardshuffle=False).decode()
    assert [sample["cls"] for sample in samples] == list(range(100))


def test_put_and_rm_of_a_tree_take_few_commits(fs, cluster, top, tmp_path):
    def commits():
        targets = json.loads(run([SHEEN, "status", "--json", cluster.config]).stdout)["targets"]
        return sum(target["counters"]["last_entry"] for target in targets if target["kind"] == "mdt")

    files = {f"{number % 3}/{number}": bytes([number % 256]) * number for number in range(900)}
    for name, data in (files := files | {"0/long": bytes(5 << 20)}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    before = commits()
    fs.put(str(tmp_path), f"{top}/tree", recursive=True)
    same = fs.cat(fs.find(f"{top}/tree")) == {f"{top}/tree/{name}": data for name, data in files.items()}
    fs.rm(f"{top}/tree/1/*")
    fs.rm(f"{top}/tree", recursive=True)
    assert same and fs.ls(top) == [] and commits() - before < 200
