"""Sheen, CephFS, GlusterFS, MooseFS and the bare limits, in interleaved rounds, on a disk and on tmpfs.

Each file system has four targets, one copy of the data, its default settings and four mounts. The
path limit is the lower of fio on the bare medium and half of iperf3 on loopback. The floor is a FUSE
server over tmpfs, with all the kernel's caches on. The flushing floor also flushes the medium once
for each close after writes, each link and each rename. It prints medians, spread and ratios, and writes
every sample as JSON, and a chart. It needs root, and exits 1 if a target is missed.
"""

import json
import os
import shutil
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from chart import draw
from harness import BARE_DISK, bench, empty, iperf3, mount, mounted, parser, scratch, show
from rivals import FLUSHING, PEERS, peer
from workloads import LONGEST_CREATE, RANKS, WORKLOADS, large_files

# For each row, each contender's figure in each round.
Samples = dict[str, dict[str, list[float]]]

SHEEN, BEST, LIMIT, NETWORK = "Sheen", "the best peer", "the path limit", "iperf3"
FLOOR, LIBRARY, LAZY = "the floor", "library stream read", "Sheen, lazy_close"
# The targets are against the peers' defaults.
COLUMNS = PEERS | {"synced": "MooseFS, synced"}
TREE_ROWS = (
    "git status",
    "rm -r",
    *(f"{name}, {state}" for name in ("imports", "ls -lR", "grep -r") for state in ("cold", "warm")),
)
# Any one of a row's targets will do.
ANYWHERE: dict[str, dict[str, float]] = {
    "128 KiB random read": {BEST: 2, LIMIT: 0.9},
    "4 KiB random read": {BEST: 3},
    "shared strided write": {BEST: 2},
    "small file create": {BEST: 2, FLOOR: 0.8},
    "small file stat": {BEST: 3},
    "small file read": {BEST: 3},
    "small file delete": {BEST: 2, FLOOR: 0.8},
    "small creates, four mounts": {BEST: 2},
    "small appends": {BEST: 3},
    "tree: tar -x": {BEST: 1.5, FLOOR: 0.8},
    "tree: git add": {BEST: 1.5, FLOOR: 0.8},
    **{f"tree: {row}": {BEST: 2, FLOOR: 0.8} for row in TREE_ROWS},
}
LAZY_TARGETS = {row: {BEST: 2, FLOOR: 0.8} for row in ("tree: tar -x", "tree: git add")}
LONGEST_MILLISECONDS = 1000
TARGETS = {
    "disk": {"stream write": {LIMIT: 0.9}, "stream read": {LIMIT: 0.9}} | ANYWHERE,
    "tmpfs": {"stream write": {BEST: 2.0}, "stream read": {BEST: 2.0}, LIBRARY: {NETWORK: 0.7}} | ANYWHERE,
}


def measure(
    parent: Path, peers: list[str], workloads: list[str], rounds: int, mib: int, user: int
) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))

    def note(contender: str, figures: dict[str, float]) -> None:
        for row, figure in figures.items():
            samples[row][contender].append(figure)

    with scratch(parent) as folder, ExitStack() as stack:
        folder.chmod(0o755)
        sizes = (f"--ost-size={mib // 3 + 64}M", "--mdt-size=4G")
        systems = {SHEEN: stack.enter_context(mounted(RANKS, folder, *sizes))}
        systems |= {COLUMNS[name]: stack.enter_context(peer(name, folder / name)) for name in peers}
        others = {
            label: stack.enter_context(peer(name, folder / name, user))
            for name, label in (("floor", FLOOR), ("flushing", FLUSHING))
        }
        lazy = [stack.enter_context(mount(folder, folder / "lazy", "--lazy-close")), systems[SHEEN][-1]]
        bare = folder / "bare"
        bare.mkdir()
        # Like Sheen's targets, the bare files are allocated before they are timed.
        large_files([bare], mib, *BARE_DISK)
        for _ in range(rounds):
            for workload in workloads:
                contenders = systems if workload in ("large", "shared") else systems | others
                for name, mounts in (contenders | ({LAZY: lazy} if workload == "tree" else {})).items():
                    directory = f"round.{time.time_ns()}"
                    (mounts[0] / directory).mkdir()
                    os.chown(mounts[0] / directory, user, user)
                    note(name, WORKLOADS[workload]([view / directory for view in mounts], mib, user))
                    shutil.rmtree(mounts[0] / directory)
                    empty(systems[SHEEN][0])
                if workload == "large":
                    network, medium = iperf3(), large_files([bare], mib, *BARE_DISK)
                    note("fio", medium)
                    note(
                        LIMIT,
                        {row: min(rate, network / 2) for row, rate in medium.items() if "4 K" not in row},
                    )
                    note(NETWORK, {LIBRARY: network})
                    job = (f"--jobs={RANKS}", f"--size={mib // RANKS}M")
                    note(SHEEN, {LIBRARY: bench("io", folder / "cluster/client.toml", *job)})
                    empty(systems[SHEEN][0])
    return samples


def report(samples: Samples, targets: dict[str, dict[str, float]]) -> bool:
    met = True
    for row, contenders in samples.items():
        rate = "a second" if "4 K" in row or "small" in row else "MiB/s"
        unit = "ms" if row == LONGEST_CREATE else "runs a minute" if row.startswith("tree") else rate
        print(f"{row}, {unit}:")
        for name, figures in contenders.items():
            show(f"  {name}", figures)
        peers = [contenders[name] for name in PEERS.values() if name in contenders]
        limits = contenders | ({BEST: max(peers, key=statistics.median)} if peers else {})
        for own, goals in ((SHEEN, targets), (LAZY, LAZY_TARGETS)):
            passes = [
                show(f"  {own}, target {share:.0%}", contenders[own], limits[name], name) >= share
                for name, share in goals.get(row, {}).items()
                if name in limits and all(limits[name])
            ]
            met &= any(passes) or not passes
        if row != LONGEST_CREATE and all(contenders.get(FLUSHING, [0])):
            show(f"  {SHEEN}", contenders[SHEEN], contenders[FLUSHING], FLUSHING)
    return met and max(samples.get(LONGEST_CREATE, {}).get(SHEEN, [0])) <= LONGEST_MILLISECONDS


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder on tmpfs")
    arguments.add_argument("--media", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments.add_argument("--peers", nargs="*", choices=COLUMNS, default=list(COLUMNS))
    arguments.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments.add_argument("--user", type=int, default=0, help="the uid that works with small files")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument(
        "--mib", type=int, default=1024, help="data in large files; the shared has a quarter"
    )
    arguments.add_argument(
        "--output", default="compare", help="the start of the .json's and the .svg's names"
    )
    args = arguments.parse_args()

    media, met = {}, True
    for medium in args.media:
        parent = args.dir if medium == "disk" else args.tmpfs
        media[medium] = measure(parent, args.peers, args.only, args.rounds, args.mib, args.user)
        print(f"On {medium}: medians of {args.rounds} rounds (lowest to highest).")
        met &= report(media[medium], TARGETS[medium])
    Path(f"{args.output}.json").write_text(json.dumps(media, indent=1))
    for samples in media.values():
        samples.pop(LONGEST_CREATE, None)
    draw(media, [SHEEN, *(COLUMNS[name] for name in args.peers)], Path(f"{args.output}.svg"))
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
