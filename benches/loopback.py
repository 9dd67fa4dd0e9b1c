"""`sheen net selftest` over loopback TCP, as a share of iperf3 in the same rounds.

Exits 1 if a median share is below the target.
"""

from harness import SHEEN, free_port, iperf3, parser, rounds, running, selftest, show

TARGET = 0.9


def main() -> None:
    arguments = parser(__doc__, disk=False)
    arguments.add_argument("--rounds", type=int, default=5)
    args = arguments.parse_args()

    nid = f"127.0.0.1:{free_port()}@tcp"
    with running("Listening", SHEEN, "net", "selftest", "--listen", nid):
        rates = rounds(args.rounds, lambda: {"iperf3": iperf3(), **selftest(nid, "--seconds=2")})
    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    show("iperf3", rates["iperf3"])
    shares = [show(f"selftest {op}", rates[op], rates["iperf3"], "iperf3") for op in ("read", "write")]
    raise SystemExit(min(shares) < TARGET)


if __name__ == "__main__":
    main()
