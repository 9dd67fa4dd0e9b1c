"""Small files through the library's batches, and through mounts with a directory for each process.

`compare` has the processes share one directory. It needs root, and exits 1 if a target is missed.
"""

import json
import statistics
from pathlib import Path

from harness import SHEEN, output, parser, rounds, scratch, show, two_mounts
from rivals import idle_server
from workloads import RANKS, VERBS, small_files

LIBRARY_TARGETS = {"create": 50_000, "read": 50_000}


def library(config: Path) -> dict[str, float]:
    report = json.loads(output(SHEEN, "bench", "meta", config, "--files=10000", "--json"))
    return {
        f"{row['directories']} {verb}": row[f"{verb}s_per_second"]
        for row in report["rounds"]
        for verb in VERBS
    }


def private_directories(mounts: list[Path], idle: Path) -> dict[str, float]:
    names = tuple(str(rank) for rank in range(RANKS))
    for name in names:
        (mounts[0] / name).mkdir(exist_ok=True)
    limits = small_files([idle], ("create", "delete"), names)
    return small_files(mounts, VERBS, names) | {f"idle {row}": rate for row, rate in limits.items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    args = arguments.parse_args()

    with (
        scratch(args.dir) as folder,
        two_mounts(folder, "--ost-size=256M", "--mdt-size=8G") as mounts,
        idle_server(folder / "idle") as idle,
    ):
        batches = rounds(args.rounds, lambda: library(folder / "cluster/client.toml"))
        rates, met = rounds(args.rounds, lambda: private_directories(mounts, idle)), True
    print(f"Medians of {args.rounds} rounds (lowest to highest), in files a second.")
    for name, values in batches.items():
        show(f"batches, {name}", values)
        met &= statistics.median(values) >= LIBRARY_TARGETS.get(name.split()[1], 0)
    for verb in VERBS:
        limit = rates.get(f"idle small file {verb}")
        show(f"mounts, private {verb}", rates[f"small file {verb}"], limit, "the idle server")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
