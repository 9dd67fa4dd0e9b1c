"""Filling a directory with what users bring, and removing it again: Python packages, and a folder of images."""

import random
import sys
from pathlib import Path

from everyday import runs_a_minute
from harness import output

IMAGES, CLASSES = 30_000, 100
# The mean of ImageNet's photographs.
IMAGE_BYTES = 110 << 10
PACKAGES = ("numpy", "pandas")


def packages(view: Path, local: Path) -> dict[str, float]:
    """The wheels come from a cache in `local`."""
    uv = (
        Path(sys.executable).with_name("uv"),
        "pip",
        "install",
        "--quiet",
        "--link-mode=copy",
    )
    install = (*uv, f"--python={sys.executable}", f"--cache-dir={local / 'uv'}", *PACKAGES)
    if not (local / "uv").exists():
        output(*install, f"--target={local / 'packages'}")
    return {
        "install: uv pip install": runs_a_minute(0, *install, "--offline", f"--target={view / 'packages'}"),
        "install: rm -rf of that": runs_a_minute(0, "rm", "-rf", view / "packages"),
    }


def images(view: Path, local: Path, count: int) -> dict[str, float]:
    source = local / "images"
    if not source.exists():
        rng = random.Random(1)
        noise = rng.randbytes(2 * IMAGE_BYTES)
        for number in range(count):
            path = source / str(number % CLASSES) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(noise[: rng.randrange(len(noise))])
    return {
        "install: cp -r of images": runs_a_minute(0, "cp", "-r", source, view),
        "install: rm -rf of those": runs_a_minute(0, "rm", "-rf", view / "images"),
    }
