"""Trees for the tests of `sheen cp`.

make DIR          one with everything that a copy could lose
files DIR COUNT   small files, 500 to a directory
same ONE OTHER    fails unless the two are alike in all that a copy keeps, apart from layouts
layouts DIR       prints those, for a tree in a mount
"""

import errno
import hashlib
import json
import os
import random
import stat
import subprocess
import sys
from pathlib import Path
from typing import Any

MIB = 1 << 20


def everything(top: Path) -> list[Path]:
    below = (Path(parent, name) for parent, folders, files in os.walk(top) for name in folders + files)
    return [top, *sorted(below)]


def make(top: Path) -> None:
    data = random.Random(18).randbytes
    for folder in ("sub/deeper", "empty", "shared", "closed"):
        (top / folder).mkdir(parents=True)
    sizes = {"none": 0, "small": 3901, "edge": 65_536, "over": 65_537, "large": 5 * MIB + 1, "setuid": 9}
    sizes |= {"sub/deeper/file": 1, "closed/file": 1, "shared/plain": 1, "-rf": 1, "n" * 255: 1}
    sizes |= {os.fsdecode(b"odd \xff\n\\*"): 2, ".sheen-cp.notes": 3, "private": 10, "large private": MIB}
    for name, size in sizes.items():
        (top / name).write_bytes(data(size))
    with (top / "sparse").open("wb") as sparse:
        for offset in (16 * MIB, 255 * MIB, 256 * MIB, 530 * MIB):
            os.pwrite(sparse.fileno(), data(MIB), offset)
        sparse.truncate(600 * MIB)
    (top / "symlink").symlink_to("sub/deeper")
    (top / "dangling").symlink_to("nowhere")
    os.mknod(top / "fifo", stat.S_IFIFO | 0o640)
    os.mknod(top / "socket", stat.S_IFSOCK | 0o600)
    # These majors are set aside for experiments, and no driver has them.
    os.mknod(top / "character", stat.S_IFCHR | 0o600, os.makedev(60, 1))
    os.mknod(top / "block", stat.S_IFBLK | 0o600, os.makedev(60, 2))
    for name in ("small", "large", "dangling", "fifo"):
        os.link(top / name, top / "sub" / f"{name} again", follow_symlinks=False)
    for name in ("setuid", "large", "symlink", "sub", "character", "private", "over"):
        os.lchown(top / name, 1234, 99)
    for name in ("edge", "none", "large", "sub", "private", "."):
        os.setxattr(top / name, "user.origin", data(100))
    os.setxattr(top / "symlink", "trusted.note", b"", follow_symlinks=False)
    for name, mode in {"setuid": 0o6755, "closed": 0o500, "empty": 0o1777, "edge": 0o400}.items():
        (top / name).chmod(mode)
    for name in ("private", "large private"):
        subprocess.run(["setfacl", "-m", "u:77:rw,g::---,o::---", top / name], check=True)
    subprocess.run(["setfacl", "-m", "g:88:rx,d:g:88:rwx", top / "shared"], check=True)
    for index, path in enumerate(everything(top)):
        os.utime(path, ns=(10**18, 15 * 10**17 + index), follow_symlinks=False)


def files(top: Path, count: int) -> None:
    for index in range(count):
        folder = top / str(index // 500)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(index)).write_text(str(index))


def contents(path: Path) -> tuple[str, list[int]]:
    """A hash of the data, and which MiB are not holes."""
    digest, offset = hashlib.sha256(), 0
    filled: list[int] = []
    with path.open("rb", buffering=0) as file:
        while True:
            try:
                offset = os.lseek(file.fileno(), offset, os.SEEK_DATA) // MIB * MIB
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return digest.hexdigest(), filled
            digest.update(os.pread(file.fileno(), MIB, offset))
            filled.append(offset // MIB)
            offset += MIB


def describe(top: Path) -> dict[Path, dict[str, Any]]:
    first_names: dict[int, Path] = {}
    described = {}
    for path in everything(top):
        found, name = path.lstat(), path.relative_to(top)
        names = set(os.listxattr(path, follow_symlinks=False)) - {"user.sheen.layout", "security.selinux"}
        described[name] = {
            "mode": stat.filemode(found.st_mode),
            "owner": (found.st_uid, found.st_gid),
            "mtime": found.st_mtime_ns,
            "device": found.st_rdev,
            "same as": first_names.setdefault(found.st_ino, name),
            "attributes": {each: os.getxattr(path, each, follow_symlinks=False) for each in names},
            "target": os.readlink(path) if stat.S_ISLNK(found.st_mode) else None,
            "data": (found.st_size, contents(path)) if stat.S_ISREG(found.st_mode) else None,
        }
    return described


def same(one: Path, other: Path) -> None:
    wanted, found = describe(one), describe(other)
    faults = [f"only one has {str(name)!a}" for name in wanted.keys() ^ found.keys()]
    for name in wanted.keys() & found.keys():
        faults += [
            f"{str(name)!a}: {field} is {found[name][field]!a}, and not {value!a}"
            for field, value in wanted[name].items()
            if found[name][field] != value
        ]
    if faults:
        raise SystemExit("\n".join([f"{other} is no copy of {one}", *sorted(faults)[:20]]))


def layouts(top: Path) -> None:
    def ask(command: str, paths: list[Path], *fields: str) -> None:
        rows = json.loads(subprocess.check_output(["sheen", *command.split(), "--json", *paths]))
        for path, row in zip(paths, rows, strict=True):
            print(ascii(str(path.relative_to(top))), {field: row.get(field) for field in fields})

    plain = [path for path in everything(top) if not path.is_symlink() and (path.is_file() or path.is_dir())]
    ask("getstripe -d", plain, "stripe_count", "stripe_size", "pattern", "pool", "small_limit")
    ask("getdirstripe", [path for path in plain if path.is_dir()], "stripe_count", "default")
    ask("relaxed show", plain, "relaxed")


def main() -> None:
    match sys.argv[1:]:
        case ["make", top]:
            make(Path(top))
        case ["files", top, count]:
            files(Path(top), int(count))
        case ["same", one, other]:
            same(Path(one), Path(other))
        case ["layouts", top]:
            layouts(Path(top))
        case _:
            raise SystemExit(__doc__)


if __name__ == "__main__":
    main()
