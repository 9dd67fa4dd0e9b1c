"""Four processes creating, stating, reading and deleting files of 3,901 bytes. It needs root.

One mount creates and deletes, and another stats and reads, each with the kernel's caches dropped.
Sheen is compared with a FUSE server that only flushes once for each create and delete, and with
--peers with other file systems. Then `sheen bench meta` measures the library's batches.
Exits 1 if a target is missed.
"""

import json
import multiprocessing
import os
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from harness import DEADLINE, SHEEN, output, parser, rounds, running, scratch, show
from shared import PEERS, peer

RANKS = 4
FILES = 1000
DATA = os.urandom(3901)
VERBS = ("create", "stat", "read", "delete")
LIBRARY_TARGETS = {"create": 20_000, "read": 50_000}


def work(rank: int, directory: Path, verb: str) -> None:
    for number in range(FILES):
        path = directory / f"f.{rank}.{number}"
        if verb == "create":
            path.write_bytes(DATA)
        elif verb == "delete":
            path.unlink()
        elif not (path.stat().st_size == len(DATA) if verb == "stat" else path.read_bytes() == DATA):
            raise OSError(f"{path} is not as it was written")


def measure(mounts: list[Path], private: bool) -> dict[str, float]:
    """Files a second. With one mount, it is the idle server, whose directories all exist."""
    names, rates, idle = (
        [f"{rank * private}.{time.time_ns() >> 32}" for rank in range(RANKS)],
        {},
        not mounts[1:],
    )
    for name in set() if idle else set(names):
        (mounts[0] / name).mkdir()
    for verb in VERBS[::3] if idle else VERBS:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")
        mount = mounts[verb in ("stat", "read")]
        with multiprocessing.Pool(RANKS) as pool:
            began = time.perf_counter()
            pool.starmap_async(work, [(rank, mount / names[rank], verb) for rank in range(RANKS)], 1).get(
                DEADLINE
            )
            rates[verb] = RANKS * FILES / (time.perf_counter() - began)
    for name in set() if idle else set(names):
        (mounts[0] / name).rmdir()
    return rates


def library(config: Path) -> dict[str, float]:
    report = json.loads(output(SHEEN, "bench", "meta", config, "--files=10000", "--json"))
    return {
        f"{row['directories']} {verb}": row[f"{verb}s_per_second"]
        for row in report["rounds"]
        for verb in VERBS
    }


def compare(systems: dict[str, list[Path]], private: bool, count: int) -> bool:
    def one_round() -> dict[str, float]:
        measured = {name: measure(mounts, private) for name, mounts in systems.items()}
        return {f"{name} {verb}": rate for name, rates in measured.items() for verb, rate in rates.items()}

    rates, met = rounds(count, one_round), True
    print("A directory for each process:" if private else "One directory:")
    for verb in VERBS:
        ours, passes = rates[f"sheen {verb}"], []
        if rivals := [rates[f"{name} {verb}"] for name in PEERS if name in systems]:
            for name, theirs in zip(PEERS, rivals, strict=True):
                show(f"{name} {verb}", theirs)
            passes.append(
                show(f"sheen {verb}", ours, max(rivals, key=statistics.median), "the best peer") >= 3
            )
        if idle := rates.get(f"idle {verb}"):
            show(f"idle {verb}", idle)
            passes.append(show(f"sheen {verb}", ours, idle, "the idle server") >= 0.8)
        if not passes:
            show(f"sheen {verb}", ours)
        met &= private or any(passes) or not passes
    return met


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--peers", action="store_true", help=f"compare with {', '.join(PEERS)}")
    args = arguments.parse_args()

    with scratch(args.dir) as folder, ExitStack() as stack:
        cluster, second, idle = folder / "cluster", folder / "second", folder / "idle"
        config, systems = cluster / "client.toml", {"sheen": [cluster / "mnt", second], "idle": [idle]}
        second.mkdir()
        idle.mkdir()
        flags = output("pkg-config", "--cflags", "--libs", "fuse3").split()
        output("cc", "-O2", "-o", folder / "server", Path(__file__).with_name("idle.c"), *flags)
        stack.enter_context(running("mounted", folder / "server", folder / "flushed", idle))
        stack.enter_context(running("Ctrl-C", SHEEN, "up", cluster, "--ost-size=256M"))
        stack.enter_context(running("mounted", SHEEN, "mount", config, second))
        print(f"Medians of {args.rounds} rounds (lowest to highest), in files a second.")
        rates, met = rounds(args.rounds, lambda: library(config)), True
        for name, values in rates.items():
            show(f"batches, {name}", values)
            met &= statistics.median(values) >= LIBRARY_TARGETS.get(name.split()[1], 0)
        systems |= {name: stack.enter_context(peer(name, folder / name)) for name in PEERS if args.peers}
        for private in (False, True):
            met &= compare(systems, private, args.rounds)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
