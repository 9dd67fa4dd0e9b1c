"""Streaming through the mount, as a share of the path limit measured in the same rounds.

The path limit is the lower of fio on the bare disk and half of iperf3 on loopback. Files are
written through one mount and read through another, with checksums and flushes on as always.
Exits 1 if a median share is below the target.
"""

from pathlib import Path

from harness import BARE_DISK, SHEEN, empty, fio, iperf3, parser, rounds, running, scratch, show, targets

TARGET = 0.8
JOBS = (1, 4)
DIRECTIONS = ("write", "read")


def one_round(bare: Path, writer: Path, reader: Path, mib: int) -> dict[str, float]:
    rates = {"iperf3": iperf3()}
    for direction in DIRECTIONS:
        rates[f"disk {direction}"] = fio(bare, direction, 1, mib, *BARE_DISK)
    for jobs in JOBS:
        rates[f"write {jobs}"] = fio(writer, "write", jobs, mib, "--fallocate=none")
        rates[f"read {jobs}"] = fio(reader, "read", jobs, mib)
        empty(writer)
    return rates


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=2048, help="data in each measurement")
    args = arguments.parse_args()

    with scratch(args.dir) as folder:
        cluster, bare, second = folder / "cluster", folder / "bare", folder / "second"
        bare.mkdir()
        second.mkdir()
        with (
            running("Ctrl-C", SHEEN, "up", cluster, "--ost-size", f"{args.mib // 3 + 64}M"),
            running("mounted", SHEEN, "mount", cluster / "client.toml", second),
        ):
            rates = rounds(args.rounds, lambda: one_round(bare, cluster / "mnt", second, args.mib))
            osts = [target for target in targets(second) if target["kind"] == "ost"]

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s. The OSTs use {osts[0]['engine']}.")
    for name in ("iperf3", "disk write", "disk read"):
        show(name, rates[name])
    missed = False
    for direction in DIRECTIONS:
        limits = [
            min(disk, net / 2) for disk, net in zip(rates[f"disk {direction}"], rates["iperf3"], strict=True)
        ]
        for jobs in JOBS:
            share = show(f"mount {direction}, jobs {jobs}", rates[f"{direction} {jobs}"], limits, "the limit")
            missed |= share < TARGET
    copied = sum(
        ost["counters"][name] for ost in osts for name in ("data_copied_bytes", "network_copied_bytes")
    )
    print(f"Payload that the OSS copied in user space: {copied} bytes")
    raise SystemExit(missed or copied > 0)


if __name__ == "__main__":
    main()
