"""`sheen cp`, `du`, `rm` and `find` beside the usual tools, on the same mount.

It needs root, and exits 1 if a target is missed.
"""

import os
import subprocess
import time
from pathlib import Path

from harness import MIB, SHEEN, drop_caches, empty, output, parser, rounds, scratch, show, two_mounts

FILE_BYTES = 3901
FILES_IN_DIRECTORY = 1000
DEADLINE = 3600
SPEEDUP, STREAMING_SHARE, DEPTH_SHARE = 5, 0.9, 0.67
SHALLOW, DEEP = 250, 1000


def seconds(*command: str | Path) -> float:
    drop_caches()
    # The program itself is read from the disk now, and not while it is timed.
    output(command[0], "--version")
    start = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=DEADLINE)
    return time.monotonic() - start


def make_files(top: Path, count: int) -> None:
    for index in range(count):
        folder = top / str(index // FILES_IN_DIRECTORY)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(index)).write_bytes(os.urandom(FILE_BYTES))


def check_copy(tree: Path, count: int) -> None:
    if output(SHEEN, "du", "-sb", tree).split()[0] != str(count * FILE_BYTES):
        raise SystemExit("the copy is not complete")


def copy_small_files(mounts: list[Path], local: Path, count: int) -> dict[str, float]:
    """Files a second. Each tool reads a tree that its mount has not seen."""
    writer, mount = mounts
    rates = {}
    for tool, command in (("sheen", [SHEEN, "cp"]), ("usual", ["cp", "-a"])):
        output(SHEEN, "cp", "-q", local, writer / "tree")
        rates[f"{tool} cp"] = count / seconds(*command, mount / "tree", mount / "copy")
        check_copy(writer / "copy", count)
        output(SHEEN, "rm", "-r", writer / "tree", writer / "copy")
    return rates


def count_and_remove(mounts: list[Path], local: Path, count: int) -> dict[str, float]:
    """Files a second, of a tree that the other mount has made."""
    writer, mount = mounts
    rates = {}
    for tool, prefix in (("sheen", [SHEEN]), ("usual", [])):
        output(SHEEN, "cp", "-q", local, writer / "tree")
        rates[f"{tool} du"] = count / seconds(*prefix, "du", "-s", mount / "tree")
        check_copy(mount / "tree", count)
        rates[f"{tool} rm"] = count / seconds(*prefix, "rm", "-r", mount / "tree")
    return rates


def large_file(mount: Path, local: Path, mib: int) -> dict[str, float]:
    """MiB/s, until the copy is durable."""
    inside, outside = mount / "large", local.with_name("out")
    ways = {"in": (local, inside), "within": (inside, mount / "copy"), "out": (inside, outside)}
    rates = {}
    for way, (source, copy) in ways.items():
        for tool, command in {
            "usual": ["dd", f"if={source}", f"of={copy}", "bs=1M", "conv=fsync", "status=none"],
            "sheen": [SHEEN, "cp", "-q", str(source), str(copy)],
        }.items():
            outside.unlink(missing_ok=True)
            empty(mount)
            if source == inside:
                output(SHEEN, "cp", "-q", local, inside)
            rates[f"{tool} {way}"] = mib / seconds(*command)
    output("cmp", local, outside)
    empty(mount)
    return rates


def deep_tree(mounts: list[Path]) -> dict[str, float]:
    """Levels a second."""
    writer, mount = mounts
    rates = {}
    for name, prefix, depth in (("shallow", [SHEEN], SHALLOW), ("sheen", [SHEEN], DEEP), ("usual", [], DEEP)):
        output("mkdir", "-p", writer / ("d/" * depth))
        rates[f"{name} find"] = depth / seconds(*prefix, "find", mount / "d", "-name", "x")
        output(SHEEN, "rm", "-r", writer / "d")
    return rates


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--files", type=int, default=100_000)
    arguments.add_argument("--mib", type=int, default=1024)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--copy-rounds", type=int, default=1, help="for `cp -a`, which takes minutes")
    args = arguments.parse_args()

    # Small files' data may fill a twentieth of an MDT's device, and there are two trees at a time.
    sizes = (f"--mdt-size={max(1024, 50 * args.files * FILE_BYTES // MIB)}M", f"--ost-size={args.mib + 64}M")
    with scratch(args.dir) as folder, two_mounts(folder, *sizes) as mounts:
        make_files(folder / "files", args.files)
        with (folder / "large").open("wb") as large:
            large.writelines(os.urandom(MIB) for _ in range(args.mib))
        rates = rounds(args.rounds, lambda: large_file(mounts[1], folder / "large", args.mib))
        rates |= rounds(args.rounds, lambda: deep_tree(mounts))
        rates |= rounds(args.rounds, lambda: count_and_remove(mounts, folder / "files", args.files))
        # These rounds are long, and need none to warm up.
        copies = [copy_small_files(mounts, folder / "files", args.files) for _ in range(args.copy_rounds)]
        rates |= {name: [each[name] for each in copies] for name in copies[0]}

    def share(name: str, row: str, usual: str) -> float:
        show(usual, rates[f"usual {row}"])
        return show(name, rates[f"sheen {row}"], rates[f"usual {row}"], usual)

    print("Medians (lowest to highest), in files a second.")
    met = [
        share(f"sheen {tool.split()[0]}", tool.split()[0], tool) >= SPEEDUP
        for tool in ("cp -a", "du", "rm -r")
    ]
    print("In MiB/s.")
    met += [share(f"sheen cp, {way}", way, "dd") >= STREAMING_SHARE for way in ("in", "within", "out")]
    print("In levels a second.")
    share("sheen find", "find", "GNU find")
    met.append(
        show("sheen find", rates["sheen find"], rates["shallow find"], f"{SHALLOW} levels") >= DEPTH_SHARE
    )
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
