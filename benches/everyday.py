"""What people do all day with a tree of small files. The tree is the running Python's standard library.
An ordinary user has Debian's Python instead, since root's may be out of reach.

The first mount writes and the second reads. A cold row starts with the kernel's caches dropped, and the warm one repeats it at once.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import DEADLINE, drop_caches, in_processes, output

MODULES = "asyncio, email.mime.multipart, http.server, json, logging.handlers, unittest.mock, xml.dom.minidom"
LEFT_OUT = ("./site-packages", "./test", "./config-*", "*.opt-?.pyc")
GIT_SETTINGS = ("user.name=bench", "user.email=bench@localhost", "gc.auto=0", "safe.directory=*")
LINES = 20_000


def runs_a_minute(user: int, *command: str | Path, **variables: str) -> float:
    began = time.perf_counter()
    environment = os.environ | variables
    # Waiting with a timeout would poll, and so round the time.
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=environment, user=user, group=user, extra_groups=[], cwd="/"
    ) as process:
        deadline = threading.Timer(DEADLINE, process.kill)
        deadline.daemon = True
        deadline.start()
        process.wait()
        deadline.cancel()
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return 60 / (time.perf_counter() - began)


def tree(views: list[Path], user: int) -> dict[str, float]:
    written, read = views[0] / "lib", views[-1] / "lib"
    git = ["git", *(word for setting in GIT_SETTINGS for word in ("-c", setting)), "-C", str(written)]
    python = "/usr/bin/python3" if user else sys.executable
    library = output(python, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))").strip()
    run = partial(runs_a_minute, user, HOME="/")
    run("mkdir", written)
    with tempfile.NamedTemporaryFile() as archive:
        output("tar", "-cf", archive.name, *(f"--exclude={name}" for name in LEFT_OUT), "-C", library, ".")
        os.chmod(archive.name, 0o644)
        rates = {"tar -x": run("tar", "-xf", archive.name, "-C", written)}
    drop_caches()
    readers: dict[str, tuple[str | Path, ...]] = {
        "imports": (python, "-S", "-B", "-c", f"import {MODULES}"),
        "ls -lR": ("ls", "-lR", read),
        "grep -r": ("grep", "-rc", "import", read),
    }
    for name, command in readers.items():
        for state in ("cold", "warm"):
            rates[f"{name}, {state}"] = run(*command, PYTHONPATH=str(read))
    run(*git, "init", "-q")
    rates["git add"] = run(*git, "add", ".")
    run(*git, "commit", "-qm", "all")
    run(*git, "status")
    rates["git status"] = run(*git, "status")
    rates["rm -r"] = run("rm", "-r", written)
    return {f"tree: {row}": rate for row, rate in rates.items()}


def append_lines(_: int, log: Path, follower: Path | None) -> bool:
    """Whether the follower then reads them all."""
    log.touch()
    with ExitStack() as stack:
        reader = follower and stack.enter_context(follower.open("rb"))
        with log.open("ab", buffering=0) as file:
            for _ in range(LINES):
                file.write(bytes(100))
        return not reader or len(reader.read()) == LINES * 100


def lines(views: list[Path], user: int) -> dict[str, float]:
    """A log whose reader misses lines scores 0."""
    alone, _ = in_processes(1, user, append_lines, views[0] / "log", None)
    followed, [whole] = in_processes(1, user, append_lines, views[0] / "followed", views[-1] / "followed")
    return {"small appends": LINES / alone, "small appends, with a reader": whole * LINES / followed}
