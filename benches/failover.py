"""What replication costs, and how long failures take, with real processes and default settings.

  pauses   the longest call under verified load while each server is killed, and then stopped, in turn
  calm     whether saturating load, with no fault, causes a failover
  resync   what a replica copies after it has missed 1% of the data, as 64 KiB overwrites
  restart  the time to come back from a crash, and again with ten times the data
  stream   the rate of three replicas, per byte stored, as a share of that of one

Exits 1 if a target is missed. It needs 20 GiB of disk.
"""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

from harness import DEADLINE, MIB, empty, fio, parser, rounds, show, targets
from load import loaded
from rehearsal import SERVERS, cluster


def verdict(name: str, value: float, limit: float, unit: str) -> bool:
    print(f"{name:46}{value:7.2f} {unit:2}  target: under {limit}", flush=True)
    return value < limit


def pauses(parent: Path, _: int) -> bool:
    longest: dict[str, float] = {}
    with cluster(parent, 3, 512) as sheen, loaded([sheen.mount, sheen.second_mount()]) as load:
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            for server in SERVERS:
                load.advance()
                load.longest = 0
                sheen.send(server, fault)
                time.sleep(6)
                load.advance()
                if fault == signal.SIGKILL:
                    sheen.serve(server)
                else:
                    sheen.send(server, signal.SIGCONT)
                sheen.settle()
                load.advance()
                name = f"longest pause, {fault.name} of an {server[:3].upper()}"
                longest[name] = max(longest.get(name, 0), load.longest)
    met = [verdict(name, seconds, 5, "s") for name, seconds in longest.items()]
    return all(met)


def calm(parent: Path, seconds: int) -> bool:
    def changes() -> int:
        terms = [max(sheen.counters(kind, "term")) for kind in ("mgt", "mdt")]
        return sum(terms) + max(sheen.counters("mgt", "map_version"))

    with cluster(parent, 3, 1024) as sheen, loaded([sheen.mount, second := sheen.second_mount()]) as load:
        before, common = changes(), ["--time_based", f"--runtime={seconds}", "--minimal", "--fallocate=none"]
        jobs = [f"--name=w --directory={sheen.mount} --rw=write --bs=1m --size=256m --numjobs=4"]
        jobs += [f"--name=r --directory={second} --rw=read --bs=1m --size=256m --numjobs=2"]
        jobs += [f"--name=s --directory={second} --rw=randwrite --bs=4k --size=32m --fsync=8 --numjobs=4"]
        subprocess.run(
            ["fio", *common, *" ".join(jobs).split()],
            check=True,
            capture_output=True,
            timeout=seconds + DEADLINE,
        )
        print(f"{'longest call under saturating load':46}{load.longest:7.2f} s")
        return verdict(f"elections and chain changes in {seconds} s", changes() - before, 1, "")


def resync(parent: Path, _: int) -> bool:
    files, size, piece = 16, 100 * MIB, 64 << 10
    with cluster(parent, 3, 640) as sheen:
        fio(sheen.mount, "write", files, files * size // MIB, "--fallocate=none")
        sheen.send("oss1", signal.SIGKILL)
        rng = random.Random(1)
        for path in sorted(sheen.mount.iterdir()):
            with open(path, "r+b", 0) as file:
                # Four in each of its four objects.
                for number, row in enumerate(rng.sample(range(size // MIB // 4), size // 100 // piece)):
                    os.pwrite(
                        file.fileno(),
                        rng.randbytes(piece),
                        (row * 4 + number % 4) * MIB + rng.randrange(MIB - piece),
                    )
        began = time.monotonic()
        sheen.serve("oss1")
        sheen.settle()
        print(f"{'time to return':46}{time.monotonic() - began:7.2f} s")
        rows = [
            row
            for row in targets(sheen.mount)
            if row["counters"].get("restored_bytes") and not row["counters"]["data_written_bytes"]
        ]
        share = sum(row["counters"]["restored_bytes"] for row in rows) / sum(
            row["used_bytes"] for row in rows
        )
        return verdict(f"copied by the {len(rows)} replicas that missed 1%", 100 * share, 2, "%")


def restart(parent: Path, _: int) -> bool:
    met = True
    for replicas, mib in ((1, 400), (1, 4000), (3, 400), (3, 4000)):
        with cluster(parent, replicas, 1300) as sheen:
            fio(sheen.mount, "write", 4, mib, "--fallocate=none")
            sheen.send("oss0", signal.SIGKILL)
            began = time.monotonic()
            sheen.serve("oss0")
            sheen.settle()
            met &= verdict(f"one OSS, replicas {replicas}, {mib} MiB", time.monotonic() - began, 2, "s")
            fio(sheen.mount, "write", 4, mib, "--fallocate=none")
            for path in sheen.folder.glob("*.pid"):
                sheen.send(path.stem, signal.SIGKILL)
            sheen.up.kill()
            time.sleep(0.5)
            began = time.monotonic()
            sheen.start()
            met &= verdict(f"every process, replicas {replicas}, {mib} MiB", time.monotonic() - began, 2, "s")
    return met


def stream(parent: Path, _: int) -> bool:
    mib = 1536
    with cluster(parent, 1, 576, False) as single, cluster(parent, 3, 576, False) as triple:
        readers = [single.second_mount(), triple.second_mount()]

        def one_round() -> dict[str, float]:
            rates = {}
            for copies, sheen, reader in zip((1, 3), (single, triple), readers, strict=True):
                rates[f"write {copies}"] = copies * fio(sheen.mount, "write", 4, mib, "--fallocate=none")
                rates[f"read {copies}"] = fio(reader, "read", 4, mib)
                empty(sheen.mount)
            return rates

        rates = rounds(5, one_round)
    print("MiB/s stored, and read: medians of 5 rounds (lowest to highest)")
    shares = []
    for direction in ("write", "read"):
        show(f"{direction}, 1 replica", rates[f"{direction} 1"])
        shares.append(
            show(f"{direction}, 3 replicas", rates[f"{direction} 3"], rates[f"{direction} 1"], "that")
        )
    return min(shares) >= 0.8


def main() -> None:
    parts = {part.__name__: part for part in (pauses, calm, resync, restart, stream)}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts, action="append", help="may be given several times")
    arguments.add_argument("--seconds", type=int, default=600, help="the length of `calm`")
    args = arguments.parse_args()
    met = [parts[name](args.dir, args.seconds) for name in args.only or parts]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
