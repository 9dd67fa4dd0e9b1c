"""Running Sheen and fio for a benchmark."""

import argparse
import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MIB = 1 << 20
DEADLINE = 600
SHEEN = os.environ.get("SHEEN", "sheen")


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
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


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=DEADLINE).stdout


def targets(cluster: Path) -> list[dict[str, Any]]:
    return list(json.loads(output(SHEEN, "status", "--json", cluster))["targets"])


def empty(mount: Path) -> None:
    """Deletes everything, and waits until the space is back."""
    output("find", mount, "-mindepth", "1", "-delete")
    deadline = time.monotonic() + DEADLINE
    while any(target["used_bytes"] for target in targets(mount) if target["kind"] == "ost"):
        if time.monotonic() > deadline:
            raise SystemExit("the space of deleted files did not come back")
        time.sleep(0.05)


def fio(directory: Path, direction: str, jobs: int, mib: int, *options: str) -> float:
    """MiB/s of streaming `mib` in 1 MiB blocks, split over `jobs` files. Writes count until fsync returns."""
    command = ["fio", f"--name=stream{jobs}", f"--directory={directory}", f"--rw={direction}", "--bs=1m"]
    command += [f"--numjobs={jobs}", f"--size={mib // jobs}m", "--end_fsync=1", "--group_reporting"]
    text = output(*command, "--output-format=json", *options)
    return float(json.loads(text[text.index("{") :])["jobs"][0][direction]["bw_bytes"]) / MIB
