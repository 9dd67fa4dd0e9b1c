"""What monitoring costs: two clusters side by side, one of them watched, taking turns.

While the watched one works, Prometheus scrapes each of its endpoints every second and evaluates the
alert rules, and `sheen top` runs. Both are stopped during the other's turn, so their CPU time counts
against monitoring. Timing requests and finding their jobs cannot be switched off; to count that too,
give --baseline a `sheen` that was built without them. Exits 1 if a median share is below the target.
"""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import SHEEN, empty, fio, free_port, output, parser, running, scratch, show

TARGET = 0.98
# The mount, the MGS, the MDS and the OSS.
ENDPOINTS = 4
RULES = Path(__file__).resolve().parent.parent / "packaging/monitoring/alerts.yml"


def free_ports() -> range:
    for first in range(19_000, 20_000, ENDPOINTS):
        try:
            for port in range(first, first + ENDPOINTS):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return range(first, first + ENDPOINTS)
    raise SystemExit("there are no free ports")


@contextmanager
def background(log: Path, *command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def scrapes(address: str) -> float:
    """How many scrapes have succeeded."""
    url = f"http://{address}/api/v1/query?query=sum(sum_over_time(up%5B1d%5D))"
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
            return sum(float(series["value"][1]) for series in json.load(reply)["data"]["result"])
    except OSError:
        return 0


def workloads(sheen: str, mount: Path, mib: int, files: int) -> dict[str, float]:
    rates = {
        "write, MiB/s": fio(mount, "write", 4, mib, "--fallocate=none"),
        "read, MiB/s": fio(mount, "read", 4, mib),
        "4 KiB reads, MiB/s": fio(mount, "read", 4, mib, "--rw=randread", "--bs=4k", "--io_size=32m"),
    }
    meta = ("bench", "meta", mount, "--json", "--directories=private", f"--files={files}")
    (small,) = json.loads(output(sheen, *meta))["rounds"]
    empty(mount, sheen)
    return rates | {f"{name}/s": small[f"{name}_per_second"] for name in ("creates", "stats", "deletes")}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=20)
    arguments.add_argument("--mib", type=int, default=2048, help="data in each measurement")
    arguments.add_argument("--files", type=int, default=500, help="small files of each of four jobs")
    arguments.add_argument("--baseline", default=SHEEN, help="the `sheen` of the cluster that is not watched")
    args = arguments.parse_args()
    os.environ["SLURM_JOB_ID"] = "1"

    with scratch(args.dir) as folder, ExitStack() as stack:
        ports, address = free_ports(), f"127.0.0.1:{free_port()}"
        up = ("up", "--mdt-size=512M", f"--ost-size={args.mib // 3 + 64}M")
        stack.enter_context(running("Ctrl-C", args.baseline, *up, folder / "plain"))
        stack.enter_context(running("Ctrl-C", SHEEN, *up, folder / "watched", f"--metrics={ports[0]}"))
        job = {"job_name": "sheen", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}
        config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)], "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        prometheus = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]
        top = (SHEEN, "top", folder / "watched/mnt", "--json", "--count=1000000")
        watchers = [
            stack.enter_context(background(folder / "top.log", *top)),
            stack.enter_context(
                background(folder / "log", "prometheus", *prometheus, f"--web.listen-address={address}")
            ),
        ]
        deadline = time.monotonic() + 60
        while scrapes(address) < ENDPOINTS:
            if time.monotonic() > deadline:
                raise SystemExit("Prometheus has scraped nothing")
            time.sleep(0.5)

        results: dict[str, list[dict[str, float]]] = {"plain": [], "watched": []}
        # The first round warms up, and the order alternates.
        for number in range(args.rounds + 1):
            for side in sorted(results, reverse=number % 2 == 1):
                for watcher in watchers:
                    watcher.send_signal(signal.SIGCONT if side == "watched" else signal.SIGSTOP)
                sheen = SHEEN if side == "watched" else args.baseline
                results[side].append(workloads(sheen, folder / side / "mnt", args.mib, args.files))
        watchers[1].send_signal(signal.SIGCONT)
        scraped, reports = scrapes(address), (folder / "top.log").read_text().count('"name":"1"')
        if not reports or any(watcher.poll() is not None for watcher in watchers):
            raise SystemExit("`top` or Prometheus did not watch")

    print(f"Medians of {args.rounds} rounds (lowest to highest), watched by {scraped:.0f} scrapes", end=" ")
    print(f"and {reports} reports of `top`.")
    missed = False
    for name in results["plain"][0]:
        plain, watched = ([rates[name] for rates in results[side][1:]] for side in ("plain", "watched"))
        missed |= show(name, watched, plain, "the cluster that is not watched") < TARGET
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
