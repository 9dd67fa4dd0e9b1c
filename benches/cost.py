"""What a request costs the mount and its server, with one process for each.

CPU time and wake-ups come from one run. System calls, allocations and bytes copied in user space
come from a second, since counting them takes time. A wake-up is a voluntary context switch. It needs
root, and exits 1 if an OSS reads under 12 GiB for each second of its user time.
"""

import os
import signal
import struct
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from harness import MIB, SHEEN, fio_report, output, parser, running, scratch
from workloads import FILES, RANKS, RECORD, shared_file, small_files

TARGET_GIB = 12
FILE_MIB = 256
TICKS = os.sysconf("SC_CLK_TCK")
COLUMNS = ("user µs", "kernel µs", "wake-ups", "system calls", "allocations", "KiB copied")

# It returns how many requests it made.
Work = Callable[[], float]
Bill = dict[str, float]


def cpu(pid: int) -> list[float]:
    """Microseconds in user space and in the kernel."""
    return [int(ticks) * 1e6 / TICKS for ticks in Path(f"/proc/{pid}/stat").read_text().split()[13:15]]


def sleeps(pid: int) -> Counter[str]:
    """By thread. One that ends takes its count with it."""
    counts: Counter[str] = Counter()
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(OSError):
            counts[status.parent.name] = int(
                status.read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0]
            )
    return counts


@contextmanager
def timed(pid: int, bill: Bill) -> Iterator[None]:
    (user, kernel), slept = cpu(pid), sleeps(pid)
    yield
    bill["user µs"], bill["kernel µs"] = cpu(pid)[0] - user, cpu(pid)[1] - kernel
    bill["wake-ups"] = (sleeps(pid) - slept).total()


@contextmanager
def counted(tally: Path, pid: int, bill: Bill) -> Iterator[None]:
    def counts() -> tuple[int, ...]:
        return struct.unpack("QQ", (tally / str(pid)).read_bytes())

    script = 'mount -t tracefs none /sys/kernel/tracing; exec perf stat -x, -e raw_syscalls:sys_enter -p "$0"'
    command = ["unshare", "--mount", "sh", "-c", script, str(pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as perf:
        try:
            time.sleep(0.3)
            allocations, copied = counts()
            yield
        finally:
            perf.send_signal(signal.SIGINT)
        bill["allocations"], bill["KiB copied"] = counts()[0] - allocations, (counts()[1] - copied) / 1024
        calls = perf.communicate(timeout=60)[1].splitlines()[-1].split(",")[0]
        bill["system calls"] = 0 if calls == "<not counted>" else int(calls)


def transfer(mount: Path, direction: str, block: str, seconds: int) -> float:
    job = ["--name=cost", f"--directory={mount}", f"--rw={direction}", f"--bs={block}", f"--numjobs={RANKS}"]
    job += [
        f"--size={FILE_MIB}m",
        "--fallocate=none",
        "--time_based",
        f"--runtime={seconds}",
        "--end_fsync=1",
    ]
    return float(fio_report(*job)[0][direction.removeprefix("rand")]["total_ios"])


def workloads(mounts: list[Path], seconds: int) -> dict[str, tuple[str, Work]]:
    """Each with the server that it loads."""

    def shared() -> float:
        shared_file(mounts, FILE_MIB)
        return FILE_MIB * MIB // RECORD

    def small(verb: str) -> float:
        small_files(mounts, (verb,))
        return RANKS * FILES

    return {
        "1 MiB write": ("oss0", partial(transfer, mounts[0], "write", "1m", seconds)),
        "1 MiB read": ("oss0", partial(transfer, mounts[1], "read", "1m", seconds)),
        "4 KiB read": ("oss0", partial(transfer, mounts[1], "randread", "4k", seconds)),
        "shared write": ("oss0", shared),
        **{verb: ("mds0", partial(small, verb)) for verb in ("create", "read", "delete")},
    }


def measure(folder: Path, seconds: int, counting: bool, bills: dict[tuple[str, str], Bill]) -> None:
    cluster, mounts, library = folder / "cluster", [folder / "a", folder / "b"], folder / "tally.so"
    output(
        "cc", "-O2", "-fno-builtin", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("tally.c")
    )
    sheen = ["env", f"LD_PRELOAD={library}", f"TALLY={folder}", SHEEN] if counting else [SHEEN]
    flags = ["--processes", "--no-mount", "--osts=1", "--ost-size=2G", "--mdt-size=1G"]
    with ExitStack() as stack:
        stack.enter_context(running("Ctrl-C", *sheen, "up", cluster, *flags))
        clients = []
        for mount in mounts:
            mount.mkdir()
            clients.append(
                stack.enter_context(running("mounted", *sheen, "mount", cluster / "client.toml", mount))
            )
        for row, (server, work) in workloads(mounts, seconds).items():
            sides: list[tuple[str, int, Bill]] = [("mount", client.pid, {}) for client in clients]
            sides.append((server[:3].upper(), int((cluster / f"{server}.pid").read_text()), {}))
            with ExitStack() as meters:
                for _, pid, bill in sides:
                    meters.enter_context(counted(folder, pid, bill) if counting else timed(pid, bill))
                requests = work()
            for side, _, bill in sides:
                total = bills.setdefault((row, side), dict.fromkeys(COLUMNS, 0.0))
                total |= {name: total[name] + amount / requests for name, amount in bill.items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seconds", type=int, default=4, help="the length of each stream")
    args = arguments.parse_args()

    bills: dict[tuple[str, str], Bill] = {}
    for counting in (False, True):
        with scratch(args.dir) as folder:
            measure(folder, args.seconds, counting, bills)
    print(f"{'For each':22}" + "".join(f"{name:>14}" for name in COLUMNS))
    for (row, side), bill in bills.items():
        print(f"{row:15}{side:7}" + "".join(f"{bill[name]:14.1f}" for name in COLUMNS))
    rate = 1e6 / 1024 / bills["1 MiB read", "OSS"]["user µs"]
    print(f"An OSS reads {rate:.1f} GiB for each second of user time; target {TARGET_GIB}")
    raise SystemExit(rate < TARGET_GIB)


if __name__ == "__main__":
    main()
