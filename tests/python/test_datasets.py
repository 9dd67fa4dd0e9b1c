"""Datasets, their order, and feeding them."""

import itertools
import signal

import numpy as np
import pytest
import sheenfs
import torch
from lab import Cluster, noise, put, run
from sheenfs.torch import Batches, Feed, Files, Records
from torch.utils.data import DataLoader


def content(number):
    return noise(number, 110 << 10 if number % 2 else number)


def checked(sample):
    return sample.number if sample.data.numpy().tobytes() == content(int(sample.path[-4:])) else None


def make_files(client, top, count):
    for number in range(count):
        client.makedirs(directory := f"{top}/{number // 40}", exist_ok=True)
        put(client, f"{directory}/{number:04}", content(number))
    return Files(client, top, transform=checked)


def test_ranks_take_each_sample_once_and_keep_in_step():
    for count, size, ranks in itertools.product([0, 1, 2, 7, 24, 25, 26, 101], [1, 2, 4], [1, 2, 3, 6]):
        for drop_last in (False, True):
            all_ranks = [
                Batches(range(count), size, rank=rank, world_size=ranks, drop_last=drop_last)
                for rank in range(ranks)
            ]
            shares = [list(batches) for batches in all_ranks]
            taken = [number for share in shares for batch in share for number in batch]
            assert len(taken) == len(set(taken)) == count - drop_last * (count % (size * ranks))
            assert set(taken) <= set(range(count)) and list(map(len, shares)) == list(map(len, all_ranks))
            assert all(0 < len(batch) <= size for share in shares for batch in share)
            states = [
                [batches.state_dict() for _ in batches.follow(share)]
                for batches, share in zip(all_ranks, shares, strict=True)
            ]
            assert all(some == states[0][: len(some)] for some in states)
            assert len(set(map(len, shares))) == 1 or size == 1 or count < ranks


def test_the_order_is_fixed_by_the_seed_and_the_epoch():
    def order(count, seed, epoch):
        batches = Batches(range(count), min(count, 10_000), seed=seed)
        batches.set_epoch(epoch)
        return next(iter(batches))

    # Saved positions refer to these.
    assert order(10, 0, 0) == [1, 8, 7, 0, 2, 4, 5, 6, 3, 9]
    assert order(10**12, 7, 3)[:3] == [968542640883, 612643625037, 810524933356]
    orders = [order(10_000, seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    correlations = np.corrcoef([range(10_000), *orders, np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(5)).max() < 0.05


def test_an_epoch_resumes_with_other_ranks_and_batches():
    before = [Batches(range(100), 4, seed=5, rank=rank, world_size=3) for rank in range(3)]
    loaders = [batches.follow(list(batches.__iter__())) for batches in before]
    taken = [number for loader in loaders for batch in itertools.islice(loader, 3) for number in batch]
    state = before[0].state_dict()
    assert all(batches.state_dict() == state for batches in before)
    for rank in range(2):
        after = Batches(range(100), 7, seed=5, rank=rank, world_size=2)
        after.load_state_dict(state)
        after.set_epoch(0)
        taken += itertools.chain(*after.follow(after))
        assert (after.epoch, len(after)) == (1, 8)
    assert sorted(taken) == list(range(100))
    with pytest.raises(ValueError, match="samples 100, and here it is 101"):
        Batches(range(101), 4, seed=5).load_state_dict(state)
    next(iter(after))
    with pytest.raises(RuntimeError, match="follow"):
        after.state_dict()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_each_sample_once_although_an_oss_dies(tmp_path, method):
    with Cluster(
        tmp_path, "--osts=2", "--replicas=2", "--ost-size=64M", "--processes", "--no-mount"
    ) as cluster:
        dataset = make_files(sheenfs.connect(cluster.config), "/set", 250)
        batches = Batches(dataset, 4, seed=1)
        options = {"num_workers": 4, "multiprocessing_context": method, "persistent_workers": True}
        loader, epochs = (
            DataLoader(dataset, batch_sampler=batches, collate_fn=list, timeout=120, **options),
            [],
        )
        for epoch in range(2):
            # It stops in mid-epoch with batches on their way, and resumes from its state.
            taken = list(itertools.islice(batches.follow(loader), 20))
            batches.load_state_dict(batches.state_dict())
            for step, batch in enumerate(batches.follow(loader)):
                if (epoch, step) == (0, 5):
                    cluster.signal("oss0", signal.SIGKILL)
                taken.append(batch)
            epochs.append(list(itertools.chain(*taken)))
        del loader
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(250)) and epochs[0] != epochs[1]


def test_files_are_found_through_links_and_a_change_is_named(client, mount, top):
    for name in ("b/2.jpg", "b/.hidden.jpg", "a.jpg", "a.txt", "other/1.jpg"):
        client.makedirs(f"{top}/{name}".rpartition("/")[0], exist_ok=True)
        put(client, f"{top}/{name}", b"abc")
    run(
        ["timeout", "30", "sh", "-c", "ln -s ../other c; ln -s . loop; ln -s none dangling"],
        cwd=f"{mount}{top}/b",
    )
    dataset = Files(client, top, "*.jpg")
    assert [sample.path[len(top) :] for sample in dataset] == [
        "/a.jpg",
        "/b/2.jpg",
        "/b/c/1.jpg",
        "/other/1.jpg",
    ]
    for data, error in ((b"ab", OSError), (b"abcd", ValueError)):
        put(client, f"{top}/a.jpg", data)
        with pytest.raises(error, match="a.jpg"):
            dataset[0]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        Files(client, top, "*.png")


def test_records(client, top):
    files = {f"{top}/{n}": b"head" + noise(n, 1000 * count) for n, count in enumerate([3000, 0, 7])}
    for path, data in files.items():
        put(client, path, data)
    dataset = Records(client, files, 1000, header=4)
    rows = next(iter(DataLoader(dataset, len(dataset)))).data
    same = rows.numpy().tobytes() == b"".join(data[4:] for data in files.values())
    assert same and rows.shape == (3007, 1000) and dataset.path(-7) == f"{top}/2"
    indexed = Records(client, files, index=[[(1, 3), (0, 0)], [], np.array([(0, 2)], "u4")])
    assert [bytes(sample.data) for sample in indexed] == [b"ead", b"", b"he"]
    with pytest.raises(ValueError, match="/0' has 3000004 bytes"):
        Records(client, files, 1000)
    with pytest.raises(ValueError, match="/1' reaches outside"):
        Records(client, files, index=[[], [(2, 3)], []])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_feed_reuses_only_the_buffers_that_nothing_refers_to(client, top, device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU, which nothing else does")
    put(client, f"{top}/r", data := noise(1, 600 * 5000))
    dataset, made = Records(client, f"{top}/r", 5000), []
    memory = sheenfs.torch._feed._Memory
    monkeypatch.setattr(sheenfs.torch._feed, "_Memory", lambda *how: made.append(how) or memory(*how))
    feed = Feed(dataset, Batches(dataset, 8), device=device, prefetch=3)
    assert sum(map(len, feed)) == 600 and len(made) <= 5
    kept = {number: row for batch in feed for number, row in zip(batch.numbers, batch.samples(), strict=True)}
    same = torch.cat([kept[number] for number in range(600)]).cpu().numpy().tobytes() == data
    assert same
    client.remove(f"{top}/r")
    with pytest.raises(FileNotFoundError, match="/r"):
        list(feed)
