"""What people do all day with a tree of small files. The tree is the running Python's standard library.

The first mount writes and the second reads. A cold row starts with the kernel's caches dropped, and the warm one repeats it at once.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path

from harness import DEADLINE, drop_caches

MODULES = "asyncio, email.mime.multipart, http.server, json, logging.handlers, unittest.mock, xml.dom.minidom"
LEFT_OUT = ("./site-packages", "./test", "./config-*", "*.opt-?.pyc")
GIT_SETTINGS = ("user.name=bench", "user.email=bench@localhost", "gc.auto=0", "safe.directory=*")
LINES = 20_000


def runs_a_minute(*command: str | Path, **variables: str) -> float:
    began = time.perf_counter()
    environment = os.environ | variables
    # Waiting with a timeout would poll, and so round the time.
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        deadline = threading.Timer(DEADLINE, process.kill)
        deadline.daemon = True
        deadline.start()
        process.wait()
        deadline.cancel()
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return 60 / (time.perf_counter() - began)


def tree(views: list[Path]) -> dict[str, float]:
    written, read = views[0] / "lib", views[-1] / "lib"
    git = ["git", *(word for setting in GIT_SETTINGS for word in ("-c", setting)), "-C", str(written)]
    written.mkdir()
    with tempfile.NamedTemporaryFile() as archive:
        excludes = (f"--exclude={name}" for name in LEFT_OUT)
        runs_a_minute("tar", "-cf", archive.name, *excludes, "-C", sysconfig.get_path("stdlib"), ".")
        rates = {"tar -x": runs_a_minute("tar", "-xf", archive.name, "-C", written)}
    drop_caches()
    readers: dict[str, tuple[str | Path, ...]] = {
        "imports": (sys.executable, "-S", "-B", "-c", f"import {MODULES}"),
        "ls -lR": ("ls", "-lR", read),
        "grep -r": ("grep", "-rc", "import", read),
    }
    for name, command in readers.items():
        for state in ("cold", "warm"):
            rates[f"{name}, {state}"] = runs_a_minute(*command, PYTHONPATH=str(read))
    runs_a_minute(*git, "init", "-q")
    rates["git add"] = runs_a_minute(*git, "add", ".")
    runs_a_minute(*git, "commit", "-qm", "all")
    runs_a_minute(*git, "status")
    rates["git status"] = runs_a_minute(*git, "status")
    rates["rm -r"] = runs_a_minute("rm", "-r", written)
    return {f"tree: {row}": rate for row, rate in rates.items()}


def lines(views: list[Path]) -> dict[str, float]:
    began = time.perf_counter()
    with (views[0] / "log").open("ab", buffering=0) as file:
        for _ in range(LINES):
            file.write(bytes(100))
    return {"small appends": LINES / (time.perf_counter() - began)}
