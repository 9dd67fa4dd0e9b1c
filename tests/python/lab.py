"""Clusters and processes for the tests."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import sheenfs

SHEEN = os.environ.get("SHEEN", "sheen")
MIB = 1 << 20


def need(what, present):
    if not present:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"it needs {what}")


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def put(client, path, data, **options):
    with client.open(path, "wb", **options) as file:
        file.write(data)


def wait_until(done, seconds=60):
    deadline = time.monotonic() + seconds
    while not done():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


@contextlib.contextmanager
def running(log, ready, *command):
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: ready in log.read_text() or process.poll() is not None)
            assert ready in log.read_text(), log.read_text()
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def python(script, *arguments, through=()):
    """The command that runs a script, with its arguments in `args`."""
    script = "import os, sys, time, sheenfs\nargs = sys.argv[1:]\n" + textwrap.dedent(script)
    return [*through, sys.executable, "-c", script, *map(str, arguments)]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self.folder, self.config = folder, folder / "c/client.toml"
        command = (SHEEN, "up", folder / "c", "--mdt-size=256M", *flags)
        self.enter_context(running(folder / "up.log", "Ctrl-C", *command))
        # Sessions end while there is still someone to tell.
        self.callback(sheenfs._process.end)

    @staticmethod
    def can_mount():
        return os.access("/dev/fuse", os.R_OK | os.W_OK)

    @contextlib.contextmanager
    def mounted(self, *flags, name="m"):
        (path := self.folder / name).mkdir()
        try:
            with running(self.folder / f"{name}.log", "mounted", SHEEN, "mount", self.config, path, *flags):
                yield path
        finally:
            subprocess.run(["fusermount3", "-uzq", path], timeout=30, check=False)

    def signal(self, server, number):
        os.kill(int(Path(self.folder / f"c/{server}.pid").read_text()), number)

    @contextlib.contextmanager
    def stopped(self, *servers):
        try:
            for server in servers:
                self.signal(server, signal.SIGSTOP)
            yield
        finally:
            for server in servers:
                self.signal(server, signal.SIGCONT)
