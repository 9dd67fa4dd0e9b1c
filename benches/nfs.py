"""Streaming through the pNFS data servers, as a share of the native library in the same rounds. It needs root.

The NFS client is `sheen bench nfs`, which verifies what it reads. Exits 1 if a median share is below the target.
"""

import json

from harness import MIB, SHEEN, bench, empty, output, parser, rounds, running, scratch, show

TARGET = 0.7
DIRECTIONS = ("write", "read")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=2048, help="data in each measurement")
    arguments.add_argument("--port", type=int, default=12049, help="the first of five free ports")
    args = arguments.parse_args()
    size = f"--size={args.mib}M"

    with scratch(args.dir) as folder:

        def one_round() -> dict[str, float]:
            rates = {}
            for direction in DIRECTIONS:
                rates[f"library {direction}"] = bench("io", folder / "client.toml", f"--op={direction}", size)
                empty(folder / "mnt")
            report = json.loads(output(SHEEN, "bench", "nfs", f"127.0.0.1:{args.port}", size, "--json"))
            empty(folder / "mnt")
            return rates | {
                f"NFS {direction}": report[f"{direction}_bytes_per_second"] / MIB for direction in DIRECTIONS
            }

        with running(
            "Ctrl-C", SHEEN, "up", folder, f"--ost-size={args.mib // 3 + 64}M", f"--nfs={args.port}"
        ):
            rates = rounds(args.rounds, one_round)

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    shares = []
    for direction in DIRECTIONS:
        show(f"library {direction}", limits := rates[f"library {direction}"])
        shares.append(show(f"NFS {direction}", rates[f"NFS {direction}"], limits, "the library"))
    raise SystemExit(min(shares) < TARGET)


if __name__ == "__main__":
    main()
