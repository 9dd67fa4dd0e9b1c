"""The soak of the kernel's cache. It needs root, and fails on any stale answer, unexpected error or stall.

`cache` runs the races of tests/programs/cached.py: a change has returned on one mount, and another must show it.
Each round is checked by `stat`, open, listing and permission. The races of other kinds of changes cost more, and run less often.
In `names`, eight mounts rename, create and remove in shared directories.
"""

import errno
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from harness import DEADLINE, SHEEN, in_processes, mounted, output, parser, scratch

PROGRAM = Path(__file__).parent.parent / "tests/programs/cached.py"
EXCHANGE = "an_exchange_shows_in_every_way"
RACES = (
    "stat_shows_each_change",
    "open_and_listings_show_each_change_of_names",
    "permissions_show_each_change",
    "names_that_are_written_behind_show_at_once",
)
# The program gives each of its cases a deadline.
ROUNDS_AT_ONCE = 5000
# The other races have one round for this many.
COST = 500
MOUNTS = 8
STRETCH_SECONDS = 60
# A call may wait out a few loans of names. One that waited for a lease to end was in a deadlock.
LONGEST_SECONDS = 9
LOST_RACES = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)


def race(rank: int, views: list[Path], rounds: int) -> None:
    for case, count in ((EXCHANGE, rounds), (RACES[rank], math.ceil(rounds * len(RACES) / COST))):
        variables = os.environ | {"CACHED_ROUNDS": str(count), "CASE_SECONDS": str(DEADLINE // 2)}
        command = [sys.executable, "-B", str(PROGRAM), *map(str, views), case]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            raise OSError(done.stdout)


def churn(rank: int, views: list[Path], seed: int, seconds: float) -> tuple[int, float]:
    """How many calls have succeeded, and the seconds of the longest."""
    rng = random.Random(seed * MOUNTS + rank)

    def path() -> Path:
        names = [str(rng.randrange(4)) for _ in range(rng.randint(1, 2))]
        return views[rank].joinpath(rng.choice("abc"), *names)

    calls = (
        lambda: path().write_bytes(b"data"),
        lambda: path().mkdir(),
        lambda: path().rename(path()),
        lambda: path().rename(path()),
        lambda: path().unlink(),
        lambda: path().rmdir(),
        lambda: os.listdir(path()),
    )
    succeeded, longest, ends = 0, 0.0, time.monotonic() + seconds
    while (began := time.monotonic()) < ends:
        try:
            rng.choice(calls)()
            succeeded += 1
        except OSError as error:
            if error.errno not in LOST_RACES:
                raise
        longest = max(longest, time.monotonic() - began)
    return succeeded, longest


def names(views: list[Path], minutes: float) -> bool:
    for name in "abc":
        (views[0] / name).mkdir()
    stretches = math.ceil(minutes * 60 / STRETCH_SECONDS)
    results = []
    for seed in range(stretches):
        results += in_processes(MOUNTS, 0, churn, views, seed, minutes * 60 / stretches)[1]
        if len({output("find", view, "-printf", "%P %y %i %n %s\n") for view in views}) > 1:
            raise SystemExit("the mounts show different trees")
    output(SHEEN, "lfsck", views[0])
    longest = max(seconds for _, seconds in results)
    print(f"{sum(calls for calls, _ in results)} calls have succeeded, and the longest took {longest:.1f} s")
    return longest < LONGEST_SECONDS


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=("cache", "names"), default=["cache", "names"])
    arguments.add_argument("--rounds", type=int, default=1_000_000, help="of `cache`")
    arguments.add_argument("--minutes", type=float, default=10, help="of `names`")
    arguments.add_argument("--mdts", type=int, default=1)
    args = arguments.parse_args()

    with (
        scratch(args.dir) as folder,
        mounted(MOUNTS, folder, "--ost-size=256M", f"--mdts={args.mdts}") as views,
    ):
        folder.chmod(0o755)
        if "names" in args.only and not names(views, args.minutes):
            raise SystemExit(1)
        if "cache" in args.only:
            each = math.ceil(args.rounds / len(RACES))
            for done in range(0, each, ROUNDS_AT_ONCE):
                in_processes(len(RACES), 0, race, views[:2], min(ROUNDS_AT_ONCE, each - done))
                print(f"{min(done + ROUNDS_AT_ONCE, each) / each:.0%}", end=" ", flush=True)
            print(f"{args.rounds} rounds have passed, and {args.rounds // COST} of each other race")


if __name__ == "__main__":
    main()
