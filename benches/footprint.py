"""Start-up time, peak memory after a 1 GiB and a 10 GiB file, and idle CPU, all with default settings.

The servers and the mount run apart, so that each can be measured. It needs 18 GiB of disk.
Exits 1 if a target is missed.
"""

import os
import time
from pathlib import Path

from harness import SHEEN, empty, fio, parser, running, scratch

IDLE_SECONDS = 20


def family(pid: int) -> list[int]:
    return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def peak_mib(pids: list[int]) -> float:
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024


def cpu_seconds(pids: list[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in fields) / os.sysconf("SC_CLK_TCK")


def measure(folder: Path, flags: list[str]) -> list[tuple[str, float, float]]:
    cluster, mount = folder / "cluster", folder / "mount"
    mount.mkdir()
    figures: list[tuple[str, float, float]] = []
    for start in ("first start", "restart"):
        began = time.monotonic()
        with running("Ctrl-C", SHEEN, "up", cluster, *flags):
            figures.append((f"{start}, s", time.monotonic() - began, 3))
    with (
        running("Ctrl-C", SHEEN, "up", cluster, "--no-mount", *flags) as up,
        running("mounted", SHEEN, "mount", cluster / "client.toml", mount) as client,
    ):
        servers = family(up.pid)
        for gib in (1, 10):
            empty(mount)
            fio(mount, "write", 1, gib << 10, "--fallocate=none")
            fio(mount, "read", 1, gib << 10)
            figures.append((f"mount, {gib} GiB file, MiB", peak_mib([client.pid]), 512))
            figures.append((f"servers, {gib} GiB file, MiB", peak_mib(servers), 1024))
        time.sleep(5)
        before = cpu_seconds([client.pid, *servers])
        time.sleep(IDLE_SECONDS)
        figures.append(
            ("idle, % of a core", (cpu_seconds([client.pid, *servers]) - before) / IDLE_SECONDS * 100, 2)
        )
    return figures


def main() -> None:
    args = parser(__doc__).parse_args()
    missed = False
    for flags in ([], ["--processes"]):
        with scratch(args.dir) as folder:
            figures = measure(folder, flags)
        print(" ".join(["sheen up", *flags]))
        for name, value, limit in figures:
            missed |= value >= limit
            print(f"  {name:28}{value:8.2f}   target: under {limit}")
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
