"""An hour of verified load on two mounts of three replicas, with faults and snapshots.

Servers are stopped, and killed and started again, in a seeded order. One of each kind is only ever
stopped, so that it lives as long as the mounts do. Every tenth of the run, the load ends, its files
and snapshots are deleted, and those processes are measured. It fails on any wrong result or failed
call, on a finding of scrub or LFSCK, if the space does not come back, or if the last third of the
measurements shows more memory or descriptors than the third before, beyond a small allowance.
Open connections come and go with the lead and the load, so the process that dialled them is held to
LNet's limit instead. One whose peer has gone is not open, and counts with the other descriptors.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

from harness import SHEEN, empty, output, parser, targets
from load import loaded
from rehearsal import SERVERS, Cluster, cluster

STRETCHES = 10
# Seconds. A process returns its free memory every 10.
REST = 12
SURVIVORS = ("mgs0", "mds0", "oss0")
# A share of the earlier figure, and an amount.
ALLOWANCES = {"MiB": (0.05, 4), "other descriptors": (0, 2), "KiB of rows": (0.05, 16)}
# The four lanes have up to ten, on each core.
CEILINGS = {"connections to one NID": 10 * len(os.sched_getaffinity(0))}
ESTABLISHED = "01"


def stretch(sheen: Cluster, mounts: list[Path], rng: random.Random, seconds: float) -> tuple[int, int, float]:
    """How many faults and steps of the load there were, and the longest step."""
    ends, faults, snapshots = time.monotonic() + seconds, 0, []
    with loaded(mounts) as load:
        while time.monotonic() < ends and not load.stopping.is_set():
            snapshots.append(f"soak{faults}")
            output(SHEEN, "snapshot", "create", mounts[0], snapshots[-1])
            if len(snapshots) > 3:
                output(SHEEN, "snapshot", "delete", mounts[0], snapshots.pop(0))
            server = rng.choice(SERVERS)
            kills = server not in SURVIVORS and rng.random() < 0.7
            sheen.send(server, signal.SIGKILL if kills else signal.SIGSTOP)
            time.sleep(rng.uniform(0.1, 6))
            if kills:
                sheen.serve(server)
            else:
                sheen.send(server, signal.SIGCONT)
            sheen.settle()
            load.advance()
            time.sleep(rng.uniform(0, 4))
            faults += 1
    for check in ("scrub", "lfsck"):
        output(SHEEN, check, mounts[0])
    for name in snapshots:
        output(SHEEN, "snapshot", "delete", mounts[0], name)
    empty(mounts[0])
    return faults, sum(load.steps), load.longest


def descriptors(pid: int) -> tuple[int, int]:
    """The most open connections to one address, and the descriptors that are no open connection."""
    held = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.append(os.readlink(link))
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines())
    peers = {f"socket:[{row[9]}]": row[2] for row in rows if row[3] == ESTABLISHED}
    connections = Counter(peers[name] for name in held if name in peers)
    return max(connections.values()), len(held) - connections.total()


def holdings(sheen: Cluster, pids: dict[str, int]) -> dict[tuple[str, str], float]:
    rows = max(target["used_bytes"] for target in targets(sheen.mount) if target["kind"] == "mdt")
    figures = {("the MDT", "KiB of rows"): rows / 1024}
    for name, pid in pids.items():
        figures[name, "MiB"] = (
            int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
        )
        figures[name, "connections to one NID"], figures[name, "other descriptors"] = descriptors(pid)
    return figures


def has_grown(unit: str, figures: list[float]) -> bool:
    if unit in CEILINGS:
        return max(figures) > CEILINGS[unit]
    share, amount = ALLOWANCES[unit]
    return median(figures[-3:]) > median(figures[-6:-3]) * (1 + share) + amount


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--minutes", type=float, default=60)
    arguments.add_argument("--seed", type=int, default=1)
    args = arguments.parse_args()

    rng, history = random.Random(args.seed), []
    with cluster(args.dir, 3, 512) as sheen:
        mounts = [sheen.mount, sheen.second_mount()]
        pids = {name: int((sheen.folder / f"{name}.pid").read_text()) for name in SURVIVORS}
        for _ in range(STRETCHES):
            faults, steps, longest = stretch(sheen, mounts, rng, args.minutes * 60 / STRETCHES)
            time.sleep(REST)
            history.append(holdings(sheen, pids | {"the mount": sheen.up.pid}))
            print(f"{faults} faults and {steps} steps, the longest {longest:.1f} s", flush=True)
    steady = True
    for name, unit in history[0]:
        figures = [sample[name, unit] for sample in history]
        grew = has_grown(unit, figures)
        print(f"{f'{name}, {unit}':34}" + "".join(f"{figure:6.0f}" for figure in figures) + "  grew" * grew)
        steady &= not grew
    raise SystemExit(not steady)


if __name__ == "__main__":
    main()
