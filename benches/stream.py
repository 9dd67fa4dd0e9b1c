"""Streaming through the mount, as a share of the path limit measured in the same rounds.

The path limit is the lower of fio on the bare disk and half of iperf3 on loopback. Files are
written through one mount and read through another, with checksums and flushes on as always.
Exits 1 if a median share is below the target.
"""

import json
import socket
import statistics
from collections import defaultdict
from pathlib import Path

from harness import MIB, SHEEN, empty, fio, output, parser, running, scratch, targets

TARGET = 0.8
JOBS = (1, 4)
DIRECTIONS = ("write", "read")


def iperf3() -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with running(
        "listening", "iperf3", "--server", "--one-off", "--forceflush", "-B", "127.0.0.1", "-p", port
    ):
        report = json.loads(output("iperf3", "--client", "127.0.0.1", "-p", port, "--time", "2", "--json"))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8 / MIB


def one_round(bare: Path, writer: Path, reader: Path, mib: int) -> dict[str, float]:
    rates = {"iperf3": iperf3()}
    for direction in DIRECTIONS:
        rates[f"disk {direction}"] = fio(
            bare, direction, 1, mib, "--direct=1", "--ioengine=io_uring", "--iodepth=32"
        )
    for jobs in JOBS:
        rates[f"write {jobs}"] = fio(writer, "write", jobs, mib, "--fallocate=none")
        rates[f"read {jobs}"] = fio(reader, "read", jobs, mib)
        empty(writer)
    return rates


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=2048, help="data in each measurement")
    args = arguments.parse_args()

    rates: dict[str, list[float]] = defaultdict(list)
    with scratch(args.dir) as folder:
        cluster, bare, second = folder / "cluster", folder / "bare", folder / "second"
        bare.mkdir()
        second.mkdir()
        with (
            running("Ctrl-C", SHEEN, "up", cluster, "--ost-size", f"{args.mib // 3 + 64}M"),
            running("mounted", SHEEN, "mount", cluster / "client.toml", second),
        ):
            # Not counted: the first write to a preallocated block is slower, for fio and Sheen alike.
            one_round(bare, cluster / "mnt", second, args.mib)
            for _ in range(args.rounds):
                for name, rate in one_round(bare, cluster / "mnt", second, args.mib).items():
                    rates[name].append(rate)
            osts = [target for target in targets(second) if target["kind"] == "ost"]

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s. The OSTs use {osts[0]['engine']}.")
    for name in ("iperf3", "disk write", "disk read"):
        print(f"{name:22}{spread(rates[name], '.0f')}")
    missed = False
    for direction in DIRECTIONS:
        limits = [
            min(disk, net / 2) for disk, net in zip(rates[f"disk {direction}"], rates["iperf3"], strict=True)
        ]
        for jobs in JOBS:
            mount = rates[f"{direction} {jobs}"]
            shares = [rate / limit for rate, limit in zip(mount, limits, strict=True)]
            missed |= statistics.median(shares) < TARGET
            print(
                f"{f'mount {direction}, jobs {jobs}':22}{spread(mount, '.0f'):24}{spread(shares, '.0%')} of the limit"
            )
    copied = sum(
        ost["counters"][name] for ost in osts for name in ("data_copied_bytes", "network_copied_bytes")
    )
    print(f"Payload that the OSS copied in user space: {copied} bytes")
    raise SystemExit(missed or copied > 0)


if __name__ == "__main__":
    main()
