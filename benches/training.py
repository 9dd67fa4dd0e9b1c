"""The Python client: streaming, shuffled samples and checkpoints. It needs root.

streaming    One file in 1 MiB calls, against `sheen bench io` through the Rust library.
samples      Shuffled files of 110 KiB in 100 directories, with the kernel's caches dropped. A plain DataLoader
             opens and reads each on a mount, and with --peers on those of other file systems.
checkpoints  Saves against the streaming write, and the memory that they take.
device       With --device cuda: records and a safetensors file into the device's memory, verified.

Exits 1 if a target is missed.
"""

import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import sheenfs
import torch
from harness import DEADLINE, MIB, SHEEN, bench, empty, parser, rounds, running, scratch, show
from rivals import PEERS, peer
from safetensors.torch import save_file
from sheenfs.torch import Batches, CheckpointReader, CheckpointWriter, Feed, Files, Records, load_safetensors
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save
from torch.utils.data import DataLoader, Dataset

PARTS = ("streaming", "samples", "checkpoints", "device")
SAMPLE = 110 << 10
BATCH = 64
WORKERS = 4
warnings.filterwarnings("ignore", "torch.distributed is|This DataLoader will create")


def rate(amount: float, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return amount / (time.perf_counter() - began)


def streaming(config: Path, mount: Path, mib: int, count: int) -> bool:
    client, block, large = sheenfs.connect(config), bytearray(os.urandom(MIB)), torch.ones(16 * MIB)

    def write(file: sheenfs.File) -> None:
        for _ in range(mib):
            file.write(block)
        file.sync()

    def read(file: sheenfs.File, buffer: Any) -> None:
        file.seek(0)
        while file.readinto(buffer):
            pass

    def one_round() -> dict[str, float]:
        rates = {}
        for op in ("write", "read"):
            rates[f"Rust {op}"] = bench("io", config, f"--op={op}", f"--size={mib}M")
            empty(mount)
        with client.open("stream", "w+b") as file:
            rates["write"] = rate(mib, partial(write, file))
            rates["read"] = rate(mib, partial(read, file, block))
            rates["read 64 MiB"] = rate(mib, partial(read, file, large))
        empty(mount)
        return rates

    rates, shares = rounds(count, one_round), []
    print("Streaming, in MiB/s:")
    for name, values in rates.items():
        limits = None if "Rust" in name else rates[f"Rust {name.split()[0]}"]
        shares.append(show(name, values, limits, "the Rust library"))
    return min(shares) >= 0.9


class Plain(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        data = torch.empty(SAMPLE, dtype=torch.uint8)
        with self.paths[index].open("rb", buffering=0) as file:
            if file.readinto(data.numpy().data) != SAMPLE:
                raise OSError(f"{self.paths[index]} is short")
        return data


def epoch(loader: Iterable[Sized], files: int) -> float:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")

    def drain() -> None:
        if sum(map(len, loader)) != files:
            raise SystemExit("samples were lost")

    return rate(files, drain)


def samples(config: Path, systems: dict[str, list[Path]], files: int, count: int) -> bool:
    names, data = [f"set/{number % 100}/{number}" for number in range(files)], os.urandom(SAMPLE)
    loaders: dict[str, Iterable[Sized]] = {}
    for name, (writer, reader) in systems.items():
        for number in range(100):
            (writer / f"set/{number}").mkdir(parents=True)
        with ThreadPoolExecutor(8) as writers:
            list(writers.map(Path.write_bytes, [writer / name for name in names], [data] * files))
        plain = Plain([reader / name for name in names])
        loaders[f"{name} mount"] = DataLoader(plain, BATCH, shuffle=True, num_workers=WORKERS)
    dataset = Files(sheenfs.connect(config), "set", transform=lambda sample: sample.data)
    loaders["Files"] = DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS)
    loaders["Feed"] = Feed(dataset, Batches(dataset, BATCH))

    rates = rounds(count, lambda: {name: epoch(loader, files) for name, loader in loaders.items()})
    rivals = [rates[f"{name} mount"] for name in PEERS if name in systems]
    print("Samples a second:")
    best = max(rivals, key=statistics.median, default=None)
    shares = {name: show(name, values, best, "the best peer") for name, values in rates.items()}
    empty(systems["sheen"][0])
    return not rivals or min(shares["Files"], shares["Feed"]) >= 3


def state_of(mib: int) -> dict[str, torch.Tensor]:
    """Half of it is in one tensor, and the rest in matrices of 8 MiB and their biases."""
    state = {"large": torch.ones(mib * MIB // 8)}
    for layer in range(mib // 16):
        state |= {f"{layer}.weight": torch.ones(1024, 2046), f"{layer}.bias": torch.ones(2048)}
    return state


def extra_memory(config: Path, mib: int, way: str) -> float:
    """The MiB by which connecting and saving raise a new process's peak."""

    def resident(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    state = state_of(mib)
    if way == "strided":
        state["large"] = state["large"].view(1024, -1).T
    Path("/proc/self/clear_refs").write_text("5")
    before, writer = resident("VmRSS"), CheckpointWriter(sheenfs.connect(config), "checkpoint")
    if way == "async":
        saving: Any = async_save(state, storage_writer=writer)
        saving.result()
    else:
        save(state, storage_writer=writer)
    return resident("VmHWM") - before


def checkpoints(config: Path, mount: Path, mib: int, count: int) -> bool:
    client, state = sheenfs.connect(config), state_of(mib)

    def one_round() -> dict[str, float]:
        rates = {"streaming write": bench("io", config, "--op=write", f"--size={mib}M")}
        empty(mount)
        rates["save"] = rate(mib, lambda: save(state, storage_writer=CheckpointWriter(client, "checkpoint")))
        rates["load"] = rate(mib, lambda: load(state, storage_reader=CheckpointReader(client, "checkpoint")))
        empty(mount)
        return rates

    rates = rounds(count, one_round)
    print("Checkpoints, in MiB/s:")
    show("streaming write", rates["streaming write"])
    met = show("save", rates["save"], rates["streaming write"], "the streaming write") >= 0.85
    show("load", rates["load"])
    for size, way in ((mib // 4, "plain"), (2 * mib, "plain"), (2 * mib, "strided"), (2 * mib, "async")):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            extra = pool.apply_async(extra_memory, (config, size, way)).get(DEADLINE) - size * (
                way == "async"
            )
            pool.close()
            pool.join()
        print(
            f"Extra memory of a save of {size} MiB, {way}: {extra:.0f} MiB{' and one copy' * (way == 'async')}"
        )
        met &= extra < 256
        empty(mount)
    return met


def into_device(config: Path, mount: Path, mib: int, count: int, device: str) -> bool:
    client, weights = sheenfs.connect(config), torch.randint(256, (mib, MIB), dtype=torch.uint8)
    save_file({"weights": weights}, mount / "weights")
    records = Records(client, "weights", MIB, header=client.stat("weights").st_size - mib * MIB)
    feed, expected = Feed(records, Batches(records, 16), device=device), weights.to(device)
    same = torch.equal(load_safetensors(client, "weights", device=device)["weights"], expected)
    same &= all(torch.equal(batch.data.view(len(batch), -1), expected[batch.numbers]) for batch in feed)
    ways: dict[str, Callable[[], object]] = {
        "Feed": lambda: sum(map(len, feed)),
        "load_safetensors": lambda: load_safetensors(client, "weights", device=device),
    }
    print(f"Into the memory of {device}, in MiB/s. The data is {'right' if same else 'WRONG'}.")
    for name, values in rounds(count, lambda: {key: rate(mib, way) for key, way in ways.items()}).items():
        show(name, values)
    empty(mount)
    return same


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=2048, help="data in each measurement")
    arguments.add_argument("--files", type=int, default=12_800, help="samples")
    arguments.add_argument("--only", choices=PARTS)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--peers", action="store_true", help=f"compare with {', '.join(PEERS)}")
    args = arguments.parse_args()

    with scratch(args.dir) as folder, ExitStack() as stack:
        cluster, second = folder / "cluster", folder / "second"
        config, mount = cluster / "client.toml", cluster / "mnt"
        second.mkdir()
        size = max(2 * args.mib, args.files * SAMPLE // MIB) // 3 + 64
        stack.enter_context(running("Ctrl-C", SHEEN, "up", cluster, f"--ost-size={size}M"))
        stack.enter_context(running("mounted", SHEEN, "mount", config, second))
        stack.callback(sheenfs._process.end)

        def with_peers() -> bool:
            with ExitStack() as peers:
                rivals = {
                    name: peers.enter_context(peer(name, folder / name)) for name in PEERS if args.peers
                }
                return samples(config, rivals | {"sheen": [mount, second]}, args.files, args.rounds)

        sized = (config, mount, args.mib, args.rounds)
        parts: list[Callable[[], bool]] = [
            partial(streaming, *sized),
            with_peers,
            partial(checkpoints, *sized),
        ]
        parts.append(partial(into_device, *sized, args.device))
        print(f"Medians of {args.rounds} rounds (lowest to highest).")
        met = [part() for name, part in zip(PARTS, parts, strict=True) if args.only in (None, name)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
