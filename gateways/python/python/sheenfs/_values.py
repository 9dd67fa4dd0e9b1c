"""The values that calls take and give."""

import ctypes
import errno
import operator
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

AnyPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# Anything with the buffer protocol, or a tensor in CPU memory.
Buffer: TypeAlias = Any

MAX_OFFSET = 2**63 - 1


class Range(NamedTuple):
    """Part of a file. Without a length it reaches to the end."""

    path: AnyPath
    offset: int = 0
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a file is striped, as in `sheen setstripe`. What is left open is inherited."""

    stripe_count: int | None = None
    """The number of OSTs, or -1 for all."""
    stripe_size: int | None = None
    first_ost: int | None = None
    osts: Sequence[int] = ()
    """The OST of each stripe."""
    pool: str | None = None
    small_limit: int | None = None
    """The size up to which the file lives in its inode. It is 0 for one that has left that."""


def layout_fields(
    layout: Layout,
) -> tuple[int | None, int | None, int | None, Sequence[int], str | None, int | None]:
    return (
        layout.stripe_count,
        layout.stripe_size,
        layout.first_ost,
        layout.osts,
        layout.pool,
        layout.small_limit,
    )


def path_text(path: AnyPath) -> str:
    text = os.fsdecode(path)
    if "\0" in text:
        raise ValueError("embedded null byte")
    if not text:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), text)
    return text


def offset_value(value: int, name: str = "offset") -> int:
    if not 0 <= (value := operator.index(value)) <= MAX_OFFSET:
        raise ValueError(f"the {name} {value} is not between 0 and 2**63 - 1")
    return value


def stat_result(fields: Sequence[int]) -> os.stat_result:
    """A snapshot's files have the inode numbers of the live ones, and another `st_dev`."""
    *plain, blocks, atime, mtime, ctime = fields
    extra: dict[str, float] = {"st_blocks": blocks, "st_blksize": 1 << 20}
    for name, nanoseconds in (("st_atime", atime), ("st_mtime", mtime), ("st_ctime", ctime)):
        extra[name], extra[f"{name}_ns"] = nanoseconds / 1e9, nanoseconds
    return os.stat_result((*plain, atime // 10**9, mtime // 10**9, ctime // 10**9), extra)


def byte_view(buffer: Buffer, *, writable: bool) -> memoryview:
    """The memory of `buffer` itself, as bytes."""
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        if not buffer.is_cpu:
            raise ValueError(f"the tensor is on {buffer.device}, and not in CPU memory")
        if not buffer.is_contiguous():
            raise ValueError("the tensor is strided, and not contiguous")
        if buffer.is_conj() or buffer.is_neg() or (buffer.numel() and not buffer.data_ptr()):
            raise ValueError("the tensor does not have its values in memory of its own")
        if buffer.nbytes > max(
            buffer.untyped_storage().nbytes() - buffer.storage_offset() * buffer.itemsize, 0
        ):
            raise ValueError("the tensor's storage has been freed or shrunk")
        # Through `numpy()`, its storage could never be resized again.
        memory: Any = (ctypes.c_ubyte * buffer.nbytes).from_address(buffer.data_ptr())
        memory.owner, buffer = buffer.untyped_storage(), memory
    view = memoryview(buffer)
    if writable and view.readonly:
        raise TypeError("the buffer is read-only")
    if not view.c_contiguous:
        raise ValueError("the buffer is strided, and not C-contiguous")
    # Field names stand between colons.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError("the buffer holds Python objects")
    return view.cast("B") if view.nbytes else memoryview(bytearray())
