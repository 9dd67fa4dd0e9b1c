"""This build beside the last release, in interleaved rounds, through two mounts each.

It needs root, and exits 1 if a stream or a small-file row is more than 5% slower than the release's, or
if `packages` or `images` is not 3 times as fast. Those two also run on the flushing floor of `compare`.
"""

import os
import resource
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from harness import MIB, SHEEN, empty, parser, scratch, show, two_mounts
from installs import IMAGE_BYTES, IMAGES, images, packages
from rivals import FLUSHING, peer
from workloads import WORKLOADS, streams

RELEASE, COMMIT = "0.1.0", "3306ce1"
# By how each row begins.
TARGETS = {"stream": 0.95, "small": 0.95, "install": 3}
INSTALLS = ("packages", "images")
CHOICES = [*WORKLOADS, "streams", *INSTALLS]
# Deleted small files are freed in the background, which must not slow the other down.
REAPING_SECONDS = 1.5


def build_release() -> str:
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / f"sheen-{COMMIT}"
    folder.mkdir(parents=True, exist_ok=True)
    source = subprocess.check_output(["git", "archive", COMMIT], cwd=Path(__file__).parent.parent)
    subprocess.run(["tar", "-x"], input=source, cwd=folder, check=True)
    build = ["cargo", "build", "--release", "--locked", "--package=sheenfs", "--target-dir=target"]
    subprocess.run(build, cwd=folder, check=True)
    return str(folder / "target/release/sheen")


def measure(workload: str, views: list[Path], mib: int, count: int, local: Path) -> dict[str, float]:
    if workload in INSTALLS:
        return packages(views[0], local) if workload == "packages" else images(views[0], local, count)
    return streams(views, mib) if workload == "streams" else WORKLOADS[workload](views, mib, 0)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--released", help="the release's program, instead of building it")
    arguments.add_argument("--only", nargs="+", choices=CHOICES, default=["streams", "small"])
    arguments.add_argument("--rounds", type=int, default=9)
    arguments.add_argument("--mib", type=int, default=1024, help="data in large files")
    arguments.add_argument("--images", type=int, default=IMAGES, help="how many `images` copies")
    args = arguments.parse_args()

    programs = {"this": SHEEN, RELEASE: args.released or build_release()}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    has_images = "images" in args.only
    mib = max(args.mib, has_images * args.images * IMAGE_BYTES // MIB)
    sizes = (f"--ost-size={mib // 3 + 64}M", f"--mdt-size={8 if has_images else 1}G")
    with scratch(args.dir) as folder, ExitStack() as stack:
        views = {
            name: stack.enter_context(two_mounts(folder / name, *sizes, sheen=program))
            for name, program in programs.items()
        }
        if has_images and resource.getrlimit(resource.RLIMIT_NOFILE)[1] < args.images + 1000:
            print(
                "The floor is left out: it keeps each file open, which this host allows for fewer --images."
            )
        elif has_images or "packages" in args.only:
            views[FLUSHING] = stack.enter_context(peer("flushing", folder / "flushing"))
        for workload in args.only:
            # Round 0 warms up, and the two take turns at going first.
            for number in range(args.rounds + 1):
                for name in sorted(views if workload in INSTALLS else programs, reverse=number % 2 == 1):
                    (views[name][0] / "work").mkdir()
                    figures = measure(
                        workload, [view / "work" for view in views[name]], args.mib, args.images, folder
                    )
                    if name in programs:
                        empty(views[name][0], programs[name])
                    else:
                        shutil.rmtree(views[name][0] / "work")
                    time.sleep(REAPING_SECONDS)
                    for row, figure in figures.items() if number else ():
                        samples[row][name].append(figure)

    shares = {row: show(row, rates["this"], rates[RELEASE], RELEASE) for row, rates in samples.items()}
    for row, rates in samples.items():
        if FLUSHING in rates:
            show(f"{row}, {FLUSHING}", rates[FLUSHING], rates[RELEASE], RELEASE)
    raise SystemExit(
        any(
            share < least
            for row, share in shares.items()
            for start, least in TARGETS.items()
            if row.startswith(start)
        )
    )


if __name__ == "__main__":
    main()
