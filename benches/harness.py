"""Running Sheen and fio for a benchmark."""

import argparse
import json
import multiprocessing
import os
import select
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

MIB = 1 << 20
DEADLINE = 600
BARE_DISK = ("--direct=1", "--ioengine=io_uring", "--iodepth=32", "--fixedbufs", "--registerfiles")
SHEEN = os.environ.get("SHEEN", "sheen")
# The program of `benches/tool`.
TOOL = str(Path(SHEEN).with_name("sheen-bench"))


def parser(description: str | None, disk: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if disk:
        result.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to test")
    return result


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sheen-bench.", dir=parent) as folder:
        yield Path(folder)


@contextmanager
def running(ready: str, *command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a server for the length of the block, once it has printed `ready`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            assert process.stdout
            while True:
                if not select.select([process.stdout], [], [], 60)[0] or not (
                    line := process.stdout.readline()
                ):
                    raise SystemExit(f"{command} did not start")
                if ready.encode() in line:
                    break
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def mount(folder: Path, path: Path, *flags: str, sheen: str = SHEEN) -> Iterator[Path]:
    """A further mount of the cluster in `folder`."""
    path.mkdir()
    with running("mounted", sheen, "mount", *flags, folder / "cluster/client.toml", path):
        yield path


@contextmanager
def mounted(count: int, folder: Path, *flags: str, sheen: str = SHEEN) -> Iterator[list[Path]]:
    """A new cluster, whose configuration is `folder`/cluster/client.toml."""
    cluster = folder / "cluster"
    others = [folder / f"mount{number}" for number in range(1, count)]
    with ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(running("Ctrl-C", sheen, "up", cluster, *flags))
        for path in others:
            stack.enter_context(mount(folder, path, sheen=sheen))
        yield [cluster / "mnt", *others]


def two_mounts(folder: Path, *flags: str, sheen: str = SHEEN) -> AbstractContextManager[list[Path]]:
    return mounted(2, folder, *flags, sheen=sheen)


def become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def in_processes(count: int, user: int, work: Callable[..., T], *arguments: object) -> tuple[float, list[T]]:
    """Has each rank run `work(rank, *arguments)` in a process of its own. Returns the seconds, and the results."""
    with multiprocessing.get_context("fork").Pool(count, become if user else None, (user,)) as pool:
        began = time.perf_counter()
        results = pool.starmap_async(work, [(rank, *arguments) for rank in range(count)], 1).get(DEADLINE)
        return time.perf_counter() - began, results


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=DEADLINE).stdout


def bench(*arguments: str | Path) -> float:
    """MiB/s of a `sheen bench` command."""
    return float(json.loads(output(SHEEN, "bench", *arguments, "--json"))["bytes_per_second"]) / MIB


def drop_caches() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def targets(cluster: Path, sheen: str = SHEEN) -> list[dict[str, Any]]:
    return list(json.loads(output(sheen, "status", "--json", cluster))["targets"])


def empty(mount: Path, sheen: str = SHEEN) -> None:
    """Deletes everything, and waits until the space is back."""
    output("find", mount, "-mindepth", "1", "-delete")
    deadline = time.monotonic() + DEADLINE
    while any(target["used_bytes"] for target in targets(mount, sheen) if target["kind"] == "ost"):
        if time.monotonic() > deadline:
            raise SystemExit("the space of deleted files did not come back")
        time.sleep(0.05)


def fio_report(*options: str, run: Callable[..., str] = output) -> list[dict[str, Any]]:
    """The results of each group of jobs."""
    text = run("fio", "--output-format=json", "--group_reporting", "--iomem_align=4096", *options)
    return list(json.loads(text[text.index("{") :])["jobs"])


def fio(
    directory: Path, direction: str, jobs: int, mib: int, *options: str, run: Callable[..., str] = output
) -> float:
    """MiB/s of moving `mib`, split over `jobs` files, by default in 1 MiB blocks. Writes count until fsync returns."""
    job = [f"--name=stream{jobs}", f"--directory={directory}", f"--rw={direction}", "--bs=1m"]
    job += [f"--numjobs={jobs}", f"--size={mib // jobs}m", "--end_fsync=1"]
    return float(fio_report(*job, *options, run=run)[0][direction.removeprefix("rand")]["bw_bytes"]) / MIB


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def iperf3() -> float:
    """MiB/s of one TCP stream on loopback."""
    port = free_port()
    with running(
        "listening", "iperf3", "--server", "--one-off", "--forceflush", "-B", "127.0.0.1", "-p", port
    ):
        text = output("iperf3", "--client", "127.0.0.1", "-p", port, "--time", "2", "--json")
    return float(json.loads(text)["end"]["sum_received"]["bits_per_second"]) / 8 / MIB


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def selftest(nid: str, *options: str) -> dict[str, float]:
    """MiB/s of `sheen net selftest` in each direction."""
    report = json.loads(output(SHEEN, "net", "selftest", nid, "--op=read,write", "--json", *options))
    return {test["op"]: test["bytes_per_second"] / MIB for test in report[0]["tests"]}


def rounds(count: int, measure: Callable[[], dict[str, float]]) -> dict[str, list[float]]:
    """Each figure of `measure`, from `count` rounds. One more comes first, to warm up, and is not counted."""
    results = [measure() for _ in range(count + 1)][1:]
    return {name: [result[name] for result in results] for name in results[0]}


def show(name: str, rates: list[float], limits: list[float] | None = None, of: str = "") -> float:
    """Prints a row. Returns the median of the rates' shares of the same rounds' limits."""
    shares = [rate / limit for rate, limit in zip(rates, limits, strict=True)] if limits else [1.0]
    share = f"{spread(shares, '.0%')} of {of}" if limits else ""
    print(f"{name:29} {spread(rates, '.0f' if min(rates) > 99 else '.1f'):28}{share}".rstrip(), flush=True)
    return statistics.median(shares)
