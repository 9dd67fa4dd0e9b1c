"""What Sheen is compared with: other file systems, and a FUSE server that only flushes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import output, running

HERE = Path(__file__).parent
PEERS = {"ceph": "CephFS", "gluster": "GlusterFS", "moosefs": "MooseFS"}
FLUSHING = "the flushing floor"


@contextmanager
def peer(name: str, folder: Path, user: int = 0) -> Iterator[list[Path]]:
    try:
        output(HERE / "peer", "up", name, folder, str(user))
        yield [folder / mount for mount in "abcd"]
    finally:
        output(HERE / "peer", "down", name, folder)


@contextmanager
def idle_server(folder: Path) -> Iterator[Path]:
    """It flushes a file in `folder` once for each create and each delete, and every directory exists in it."""
    (folder / "mnt").mkdir(parents=True)
    flags = output("pkg-config", "--cflags", "--libs", "fuse3").split()
    output("cc", "-O2", "-o", folder / "server", HERE / "idle.c", *flags)
    with running("mounted", folder / "server", folder / "flushed", folder / "mnt"):
        yield folder / "mnt"
