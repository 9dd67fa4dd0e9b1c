"""What snapshots cost, through a mount.

load:   the write-heavy workload of `sheen bench snapshot`, with no snapshot and with one a second, in turn.
create: how long one takes under that load, with a thousand files and with a million.
reads:  two file systems with the same history, of which one has kept it in 1,000 snapshots.

Exits 1 if a target is missed.
"""

import json
import os
import random
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from failover import verdict
from harness import MIB, SHEEN, empty, fio, output, parser, rounds, running, scratch, show, spread

SNAPSHOTS = 1000
READ_MIB = 512


@contextmanager
def cluster(parent: Path) -> Iterator[Path]:
    with scratch(parent) as folder, running("Ctrl-C", SHEEN, "up", folder, "--ost-size=2G", "--mdt-size=8G"):
        yield folder


def timeline(folder: Path, *flags: str) -> Any:
    flags += ("--workloads=write", f"--output={folder / 'timeline'}", "--force", "--json")
    return json.loads(output(SHEEN, "bench", "snapshot", folder / "mnt", *flags))


def load(parent: Path, count: int) -> bool:
    with cluster(parent) as folder:
        windows = timeline(folder, "--windows=none,schedule", "--seconds=8", f"--rounds={count}")["windows"]
    ours, base = ([row for row in windows if row["window"] == kind] for kind in ("schedule", "none"))

    def compare(field: str) -> float:
        show(f"{field}, none", limits := [row[field] for row in base])
        return show("  with snapshots", [row[field] for row in ours], limits, "that")

    met = [compare("calls_per_second") >= 0.95]
    met += [compare(f"{kind}_{rank}_ms") <= 1.1 for kind in ("read", "write") for rank in ("p95", "p99")]
    pause = "longest_pause_ms"
    compare(pause)
    met.append(statistics.median(row[pause] for row in ours) <= max(row[pause] for row in base))
    print(f"copied {sum(row['copied_bytes'] for row in ours)} bytes")
    return all(met)


def create(parent: Path, _: int) -> bool:
    met = True
    with cluster(parent) as folder:
        for files in (1000, 1_000_000):
            flags = ["--directories=private", f"--files={files // 4}", "--size=0", "--keep"]
            output(SHEEN, "bench", "meta", folder / "client.toml", *flags)
            events = timeline(folder, "--windows=schedule", "--seconds=20", "--every=500ms")["snapshots"]
            times = [1e3 * (row["end_s"] - row["start_s"]) for row in events if row["kind"] == "create"]
            print(f"{len(times)} snapshots of {files} files took {spread(times, '.1f')} ms")
            met &= verdict("the median", statistics.median(times), 50, "ms")
    return met


def reads(parent: Path, count: int) -> bool:
    with cluster(parent) as plain, cluster(parent) as kept:
        for folder in (plain, kept):
            fio(folder / "mnt", "write", 1, READ_MIB)
            (path,), chooser = (folder / "mnt").iterdir(), random.Random(1)
            with path.open("r+b", buffering=0) as file:
                for number in range(SNAPSHOTS):
                    for _ in range(8):
                        os.pwrite(file.fileno(), bytes(65536), chooser.randrange(READ_MIB * 16) * MIB // 16)
                    os.fsync(file.fileno())
                    if folder == kept:
                        output(SHEEN, "snapshot", "create", folder / "mnt", str(number))
        patterns = {"stream": (), "random 4 KiB": ("--rw=randread", "--bs=4k", "--number_ios=10000")}
        rates = rounds(
            count,
            lambda: {
                f"{name} {folder == kept}": fio(folder / "mnt", "read", 1, READ_MIB, *flags)
                for name, flags in patterns.items()
                for folder in (plain, kept)
            },
        )
        met = True
        for name in patterns:
            show(f"{name}, MiB/s", limits := rates[f"{name} False"])
            met &= show("  with snapshots", rates[f"{name} True"], limits, "that") >= 0.95
        for number in range(SNAPSHOTS):
            output(SHEEN, "snapshot", "delete", kept / "mnt", str(number))
        empty(kept / "mnt")
        print("after deleting all snapshots and files, the OSTs are empty")
    return met


def main() -> None:
    parts = {part.__name__: part for part in (load, create, reads)}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    arguments.add_argument("--rounds", type=int, default=9)
    args = arguments.parse_args()
    met = [part(args.dir, args.rounds) for name, part in parts.items() if args.only in (None, name)]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
