"""Writes and syncs under a lock until STOP appears, and checks all of it through another path: PATH OTHER STOP."""

import fcntl
import itertools
import os
import random
import sys

STEP = (4 << 20) + 1000
SLOTS = 12
path, other, stop = sys.argv[1:]
noise, latest = random.Random(1).randbytes(STEP + 9999), {}

with open(path, "wb") as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    for step in itertools.takewhile(lambda _: not os.path.exists(stop), itertools.count()):
        latest[step % SLOTS] = memoryview(noise)[step : step + STEP]
        assert os.pwrite(file.fileno(), latest[step % SLOTS], step % SLOTS * STEP) == STEP
        os.fsync(file.fileno())
        print("synced", step, flush=True)
with open(other, "rb") as check:
    assert all(check.read(STEP) == data for data in latest.values()) and not check.read()
print("verified")
