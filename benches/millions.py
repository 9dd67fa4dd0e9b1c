"""One directory of two million empty files over four MDTs, made through the library in ten rounds.

It reports the rates of the last round against the first, how evenly the MDTs hold the files, how
soon a listing through the mount begins and ends, and each process's peak memory. Exits 1 if a
target is missed.
"""

import json
import os
import re
import time
from pathlib import Path

from failover import verdict
from harness import SHEEN, output, parser, running, scratch, targets

MDTS = 4
ROUNDS = 10
JOBS = 4


def peak_mib(pid: int | str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--files", type=int, default=2_000_000)
    args = arguments.parse_args()

    flags = [f"--mdts={MDTS}", "--osts=1", "--ost-size=64M", "--processes"]
    with scratch(args.dir) as folder, running("Ctrl-C", SHEEN, "up", folder, *flags) as up:
        bench = [
            f"--jobs={JOBS}",
            f"--rounds={ROUNDS}",
            f"--files={args.files // JOBS // ROUNDS}",
            "--size=0",
        ]
        bench += ["--directories=shared", "--keep", "--json"]
        first, *_, last = json.loads(output(SHEEN, "bench", "meta", folder / "client.toml", *bench))["rounds"]
        met = []
        for verb in ("create", "stat", "read"):
            early, late = (row[f"{verb}s_per_second"] for row in (first, last))
            met.append(verdict(f"{verb}s, {early:.0f} a second over {late:.0f}", early / late, 1.5, ""))
        held = [row["inodes"] for row in targets(folder / "mnt") if row["kind"] == "mdt"]
        uneven = max(abs(100 * count / sum(held) - 100 / MDTS) for count in held)
        met.append(verdict("furthest from an even share, in points", uneven, 2, ""))

        (directory,), began = (folder / "mnt").iterdir(), time.monotonic()
        with os.scandir(directory) as entries:
            next(entries)
            met.append(verdict("first entry of a listing", time.monotonic() - began, 1, "s"))
            met.append(1 + sum(1 for _ in entries) == last["files"])
        print(f"listed {last['files']} files in {time.monotonic() - began:.1f} s")
        for name, *tests in (("find", "-name", "f.0.77"), ("lfsck",)):
            began = time.monotonic()
            output(SHEEN, name, directory, *tests)
            print(f"{name} took {time.monotonic() - began:.1f} s")
        servers = max(peak_mib((folder / f"mds{number}.pid").read_text().strip()) for number in range(MDTS))
        met.append(verdict("peak memory of an MDS, in MiB", servers, 512, ""))
        met.append(verdict("peak memory of the mount, in MiB", peak_mib(up.pid), 512, ""))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
