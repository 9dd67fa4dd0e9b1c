"""Four ranks writing interleaved 47,008-byte records to one file, until fsync returns.

Each way of writing is a share of Sheen's own streaming write by the same way, in the same round.
Exits 1 if a target is missed.
"""

from pathlib import Path

from harness import bench, empty, parser, rounds, scratch, show, two_mounts
from workloads import RANKS

# Each row's way, and the share of that way's streaming write that it should reach.
ROWS = {
    "library, strict": ("library", 0.85),
    "library, relaxed": ("library", 0.85),
    "mounts, relaxed": ("mount", 0.85),
    "mounts, strict": ("mount", 0.4),
}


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


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=1024, help="data in each measurement")
    args = arguments.parse_args()

    with scratch(args.dir) as folder, two_mounts(folder, f"--ost-size={args.mib // 2 + 256}M") as mounts:
        rates = rounds(args.rounds, lambda: one_round(folder / "cluster/client.toml", mounts, args.mib))
    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    for way in ("library", "mount"):
        show(f"streaming, {way}", rates[way])
    met = [show(row, rates[row], rates[way], "streaming") >= target for row, (way, target) in ROWS.items()]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
