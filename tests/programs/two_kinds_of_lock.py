"""A lock on either of two paths to one file blocks the other, for both `flock` and `fcntl`."""

import fcntl
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

for (first, second), call in itertools.product(
    itertools.permutations(sys.argv[1:]), (fcntl.flock, lambda file, how: fcntl.lockf(file, how, 10, 5))
):
    with open(first, "a+") as holder, open(second, "a+") as waiter, ThreadPoolExecutor() as threads:
        call(holder, fcntl.LOCK_EX)
        try:
            call(waiter, fcntl.LOCK_SH | fcntl.LOCK_NB)
            sys.exit(f"{first} did not block {second}")
        except (BlockingIOError, PermissionError):
            waiting = threads.submit(partial(call, waiter, fcntl.LOCK_EX))
        try:
            waiting.result(0.5)
            sys.exit(f"{second} did not wait for {first}")
        except TimeoutError:
            call(holder, fcntl.LOCK_UN)
        # With no notice, Linux would not ask again for 30 s.
        waiting.result(20)
