"""An OST with no network, beside fio with io_uring and a plain tokio-uring reader.

Each has one thread, and keeps 32 random reads in flight on the same file with O_DIRECT. The OST looks
up each read's extents and returns their checksums, as it does for an OSS. Exits 1 if it has under
90% of fio's rate, or is slower than tokio-uring.
"""

from functools import partial
from pathlib import Path

from harness import BARE_DISK, MIB, TOOL, fio_report, output, parser, rounds, scratch, show

TARGETS = {"fio": 0.9, "tokio-uring": 1.0}
SECONDS = 2


def one_round(image: Path, block: int) -> dict[str, float]:
    job = ["--name=engine", f"--filename={image}", "--rw=randread", f"--bs={block}", "--norandommap"]
    report = fio_report(*job, *BARE_DISK, "--time_based", f"--runtime={SECONDS}")
    rates = {
        name: float(output(TOOL, name, image, str(block), str(SECONDS))) for name in ("ost", "tokio-uring")
    }
    return rates | {"fio": report[0]["read"]["bw_bytes"] / MIB}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--mib", type=int, default=1024, help="the size of the file")
    args = arguments.parse_args()

    print(f"Medians of {args.rounds} rounds (lowest to highest), in MiB/s.")
    met = True
    with scratch(args.dir) as folder:
        # Written all over, so that no reader meets a block that the host file system knows to be empty.
        image = folder / "ost.img"
        fio_report(
            "--name=fill", f"--filename={image}", "--rw=write", "--bs=1m", f"--size={args.mib}m", *BARE_DISK
        )
        output(TOOL, "fill", image)
        for label, block in (("4 KiB", 4096), ("1 MiB", MIB)):
            rates = rounds(args.rounds, partial(one_round, image, block))
            for name, target in TARGETS.items():
                show(f"{label}, {name}", rates[name])
                met &= show(f"{label}, OST", rates["ost"], rates[name], name) >= target
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
