"""Four ranks writing interleaved 47,008-byte records to one file, until fsync returns.

Each way of writing is a share of Sheen's own streaming write by the same way, in the same round.
With --peers, which needs root, one plain Python program also writes through two strict mounts of
Sheen and of each peer. Exits 1 if a target is missed.
"""

import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import DEADLINE, MIB, SHEEN, empty, output, parser, rounds, running, scratch, show

RANKS = 4
RECORD = 47008
PEER = Path(__file__).with_name("peer")
PEERS = ("ceph", "gluster", "moosefs")
# Each row's way, and the share of that way's streaming write that it should reach.
ROWS = {
    "library, strict": ("library", 0.85),
    "library, relaxed": ("library", 0.85),
    "mounts, relaxed": ("mount", 0.85),
    "mounts, strict": ("mount", 0.4),
}


def bench(*arguments: str | Path) -> float:
    return float(json.loads(output(SHEEN, "bench", *arguments, "--json"))["bytes_per_second"]) / MIB


def one_round(config: Path, mounts: list[Path], mib: int) -> dict[str, float]:
    ways = {"library": [config], "mount": mounts}
    rates = {}
    for way, places in ways.items():
        rates[way] = bench("io", places[0], "--op=write", f"--jobs={RANKS}", f"--size={mib // RANKS}M")
        empty(mounts[0])
    for row, (way, _) in ROWS.items():
        rates[row] = bench("shared", *ways[way], f"--size={mib}M", *["--relaxed"] * ("relaxed" in row))
        empty(mounts[0])
    return rates


def write_records(rank: int, path: Path, records: int) -> None:
    record = bytes([rank + 1]) * RECORD
    with path.open("r+b", buffering=0) as file:
        for number in range(rank, records, RANKS):
            os.pwrite(file.fileno(), record, number * RECORD)
        os.fsync(file.fileno())


def plain_program(mounts: list[Path], mib: int) -> float:
    """MiB/s, or 0 if the file reads back wrong."""
    name, records = f"shared.{time.time_ns()}", mib * MIB // RECORD
    (mounts[0] / name).touch()
    jobs = [(rank, mounts[rank % 2] / name, records) for rank in range(RANKS)]
    with multiprocessing.Pool(RANKS) as pool:
        began = time.monotonic()
        pool.starmap_async(write_records, jobs, chunksize=1).get(DEADLINE)
        seconds = time.monotonic() - began
    Path("/proc/sys/vm/drop_caches").write_text("3")
    with (mounts[0] / name).open("rb") as file:
        intact = all(file.read(RECORD) == bytes([number % RANKS + 1]) * RECORD for number in range(records))
    (mounts[0] / name).unlink()
    return intact * records * RECORD / MIB / seconds


@contextmanager
def peer(name: str, folder: Path) -> Iterator[list[Path]]:
    try:
        output(PEER, "up", name, folder)
        yield [folder / "a", folder / "b"]
    finally:
        output(PEER, "down", name, folder)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument(
        "--mib", type=int, default=1024, help="data in each measurement; a quarter with peers"
    )
    arguments.add_argument("--peers", action="store_true", help=f"compare with {', '.join(PEERS)}")
    args = arguments.parse_args()

    with scratch(args.dir) as folder, ExitStack() as stack:
        cluster = folder / "cluster"
        config, mounts = cluster / "client.toml", [cluster / "mnt", folder / "second"]
        mounts[1].mkdir()
        stack.enter_context(running("Ctrl-C", SHEEN, "up", cluster, "--ost-size", f"{args.mib // 2 + 256}M"))
        stack.enter_context(running("mounted", SHEEN, "mount", config, mounts[1]))
        rates = rounds(args.rounds, lambda: one_round(config, mounts, args.mib))
        print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
        for way in ("library", "mount"):
            show(f"streaming, {way}", rates[way])
        missed = [
            row
            for row, (way, target) in ROWS.items()
            if show(row, rates[row], rates[way], "streaming") < target
        ]
        if args.peers:
            systems = {"sheen": mounts} | {
                name: stack.enter_context(peer(name, folder / name)) for name in PEERS
            }
            rates = rounds(
                args.rounds,
                lambda: {name: plain_program(views, args.mib // 4) for name, views in systems.items()},
            )
            for name in systems:
                show(name, rates[name])
            missed += [
                name for name in PEERS if statistics.median(rates[name]) >= statistics.median(rates["sheen"])
            ]
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
