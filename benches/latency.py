"""The p99 of lone 4 KiB reads through one mount, while another streams writes as fast as it can.

The limit is the same on the bare disk, with its writer held to the rate that Sheen's reached in the
round. The disk is also shown with a flush after every 8 MiB, since Sheen makes all writes durable.
Exits 1 if the median ratio to the first is over 2.
"""

from pathlib import Path

from harness import BARE_DISK, MIB, fio_report, parser, rounds, scratch, show, two_mounts

TARGET = 2
FILE_MIB = 512
# After how many writes each flushes.
BARE = {"bare disk": 0, "flushing disk": 8}


def mixed(writer: Path, reader: Path, seconds: int, *writing: str) -> tuple[float, float]:
    """The writer's MiB/s, and the reader's p99 in microseconds."""
    writes, reads = fio_report(
        *(f"--size={FILE_MIB}m", "--time_based", f"--runtime={seconds}", "--fallocate=none"),
        *("--name=stream", f"--directory={writer}", "--rw=write", "--bs=1m", *writing),
        *("--name=probe", f"--directory={reader}", "--rw=randread", "--bs=4k", "--direct=1", "--new_group"),
    )
    return writes["write"]["bw_bytes"] / MIB, reads["read"]["clat_ns"]["percentile"]["99.000000"] / 1000


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--seconds", type=int, default=3)
    args = arguments.parse_args()

    with scratch(args.dir) as folder, two_mounts(folder, "--ost-size=512M", "--mdt-size=64M") as mounts:

        def one_round() -> dict[str, float]:
            figures, (rate, p99) = {}, mixed(mounts[0], mounts[1], args.seconds)
            for name, flushes in BARE.items():
                writing = (*BARE_DISK, f"--fdatasync={flushes}", f"--rate={rate:.0f}m")
                figures[f"{name}, MiB/s"], figures[f"{name}, p99 µs"] = mixed(
                    folder, folder, args.seconds, *writing
                )
            return figures | {"Sheen, MiB/s": rate, "p99": p99}

        figures = rounds(args.rounds, one_round)
    print(f"Medians of {args.rounds} rounds (lowest to highest).")
    ours = figures.pop("p99")
    for name, values in figures.items():
        show(name, values)
    ratios = [show("Sheen, p99 µs", ours, figures[f"{name}, p99 µs"], f"the {name}'s") for name in BARE]
    raise SystemExit(ratios[0] > TARGET)


if __name__ == "__main__":
    main()
