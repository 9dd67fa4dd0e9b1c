"""A cluster whose servers can be killed, stopped and started again."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness import DEADLINE, SHEEN, running, scratch, targets

SERVERS = [
    f"{role}{number}" for role, count in (("mgs", 3), ("mds", 3), ("oss", 4)) for number in range(count)
]


class Cluster:
    def __init__(self, folder: Path, stacks: tuple[ExitStack, ExitStack], flags: list[str]) -> None:
        self.folder, (self.servers, self.mounts), self.flags = folder, stacks, flags
        self.mount = folder / "mnt"
        self.served: dict[str, subprocess.Popen[bytes]] = {}
        self.up = self.start()

    def start(self) -> subprocess.Popen[bytes]:
        return self.mounts.enter_context(running("Ctrl-C", SHEEN, "up", self.folder, *self.flags))

    def second_mount(self) -> Path:
        (path := self.folder / "second").mkdir()
        self.mounts.enter_context(running("mounted", SHEEN, "mount", self.folder / "client.toml", path))
        return path

    def send(self, server: str, number: signal.Signals) -> None:
        os.kill(int((self.folder / f"{server}.pid").read_text()), number)

    def serve(self, server: str) -> None:
        """It stops when the last of the mounts has gone."""
        if server in self.served:
            self.served[server].wait(DEADLINE)
        process = self.served[server] = subprocess.Popen([SHEEN, "serve", self.folder / f"{server}.toml"])
        self.servers.callback(process.wait, 60)
        self.servers.callback(process.terminate)

    def settle(self) -> None:
        deadline = time.monotonic() + DEADLINE
        while subprocess.run([SHEEN, "status", self.mount], capture_output=True, check=False).returncode:
            if time.monotonic() > deadline:
                raise SystemExit("the replicas did not get in sync")
            time.sleep(0.02)

    def counters(self, kind: str, name: str) -> list[int]:
        rows: list[dict[str, Any]] = [row for row in targets(self.mount) if row["kind"] == kind]
        return [row["counters"].get(name, 0) for row in rows]


@contextmanager
def cluster(parent: Path, replicas: int, ost_mib: int, processes: bool = True) -> Iterator[Cluster]:
    flags = ["--replicas", str(replicas), "--ost-size", f"{ost_mib}M", *["--processes"] * processes]
    with scratch(parent) as folder, ExitStack() as servers, ExitStack() as mounts:
        yield Cluster(folder / "cluster", (servers, mounts), flags)
