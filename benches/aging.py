"""Streaming reads of files that were not written as streams, as a share of a fresh file's of the same size.

  interleaved  four ranks wrote it as 47,008-byte records, through two strict mounts
  overwritten  it fills 85% of its OSTs, and has been overwritten once over in random blocks
  rewritten    it was written as a stream into the space that the overwritten one left

Exits 1 if a median share is below 80%.
"""

from pathlib import Path

from harness import MIB, fio_report, parser, rounds, scratch, show, targets, two_mounts
from workloads import shared_file

TARGET = 0.8


def run(path: Path, direction: str, size: int, *options: str) -> float:
    job = ["--name=aging", f"--filename={path}", f"--rw={direction}", f"--size={size // MIB}m", "--bs=1m"]
    report = fio_report(*job, "--fallocate=none", "--end_fsync=1", *options)[0]
    return float(report[direction.removeprefix("rand")]["bw_bytes"]) / MIB


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--ost-mib", type=int, default=320, help="the size of each of four OSTs")
    arguments.add_argument("--blocks", default="4k-128k", help="the range of the overwrites' sizes")
    args = arguments.parse_args()

    aged_flags = (f"--ost-size={args.ost_mib}M", "--mdt-size=64M")
    with (
        scratch(args.dir) as folder,
        two_mounts(folder / "roomy", f"--ost-size={3 * args.ost_mib}M", "--mdt-size=64M") as roomy,
        two_mounts(folder / "full", *aged_flags) as full,
    ):
        capacity = sum(target["total_bytes"] for target in targets(full[0]) if target["kind"] == "ost")
        size, spare = capacity * 85 // 100, capacity * 10 // 100
        run(roomy[0] / "fresh", "write", size)
        run(roomy[0] / "short", "write", spare)
        shared_file(roomy, size // MIB + 1)
        run(full[0] / "old", "write", size)
        run(full[0] / "old", "randwrite", size, f"--bsrange={args.blocks}", "--norandommap")
        run(full[0] / "new", "write", spare)
        # Each is read for as long as the others, and is too large to stay in a mount's cache.
        reads = {
            "fresh": (roomy[1] / "fresh", size),
            "interleaved": (roomy[1] / "shared", size),
            "overwritten": (full[1] / "old", size),
            "fresh and short": (roomy[1] / "short", spare),
            "rewritten": (full[1] / "new", spare),
        }
        rates = rounds(
            args.rounds,
            lambda: {
                name: run(path, "read", length, f"--loops={size // length}")
                for name, (path, length) in reads.items()
            },
        )
    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    baselines = {"interleaved": "fresh", "overwritten": "fresh", "rewritten": "fresh and short"}
    for name in sorted(set(baselines.values())):
        show(name, rates[name])
    shares = [show(name, rates[name], rates[fresh], "a fresh file") for name, fresh in baselines.items()]
    raise SystemExit(min(shares) < TARGET)


if __name__ == "__main__":
    main()
