"""Moving tensors of any shape, strides and device to and from a file, in bounded memory."""

import errno
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from .._file import File

# The size of a buffer for what cannot go straight to or from a tensor's own memory.
BOUNCE_BYTES = 32 << 20
_ALIGNMENT = 16


class Stored(NamedTuple):
    """Where a tensor's elements are in a file. The strides count elements."""

    offset: int
    dtype: torch.dtype
    strides: Sequence[int]

    def extent(self, shape: Sequence[int]) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, in order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _slices(tensor: torch.Tensor, stored: Stored) -> Iterator[tuple[torch.Tensor, Stored]]:
    """Cuts a tensor into parts that each fit a bounce buffer, in the order of the file."""
    if stored.extent(tensor.shape) <= BOUNCE_BYTES:
        yield tensor, stored
        return
    dimension = next(dimension for dimension, size in enumerate(tensor.shape) if size > 1)
    step = stored.strides[dimension] * stored.dtype.itemsize
    count = max(BOUNCE_BYTES // step, 1)
    for start in range(0, tensor.shape[dimension], count):
        part = tensor.narrow(dimension, start, min(count, tensor.shape[dimension] - start))
        yield from _slices(part, stored._replace(offset=stored.offset + start * step))


class Writer:
    """Writes tensors densely, one after another."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._bounces: dict[bool, torch.Tensor] = {}

    def write(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise ValueError("only dense tensors that have data can be saved")
        if _is_plain(tensor) or not tensor.numel():
            self._file.write(tensor if tensor.numel() else b"")
            return
        if tensor.is_cuda not in self._bounces:
            self._bounces[tensor.is_cuda] = torch.empty(
                BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda
            )
        # The client sends each part while the next is copied.
        for part, _ in _slices(tensor.detach(), Stored(0, tensor.dtype, dense_strides(tensor.shape))):
            bounce = self._bounces[tensor.is_cuda][: part.numel() * part.element_size()]
            bounce.view(part.dtype).view(part.shape).copy_(part)
            self._file.write(bounce)


def _fill(file: File, offsets: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
    for tensor, offset, count in zip(tensors, offsets, file.read_ranges_into(offsets, tensors), strict=True):
        if count < tensor.nbytes:
            raise OSError(
                errno.EIO, f"the file is truncated: it ends before byte {offset + tensor.nbytes}", file.name
            )


def _loads(
    parts: Iterable[tuple[torch.Tensor, Stored]],
) -> Iterator[list[tuple[torch.Tensor, Stored, slice]]]:
    """Groups parts into what fills a bounce buffer, each with its place there."""
    load: list[tuple[torch.Tensor, Stored, slice]] = []
    used = 0
    for part, stored in parts:
        if used + (extent := stored.extent(part.shape)) > BOUNCE_BYTES:
            yield load
            load, used = [], 0
        load.append((part, stored, slice(used, used + extent)))
        used += extent + -extent % _ALIGNMENT
    if load:
        yield load


def _read_bouncing(file: File, wanted: Sequence[tuple[torch.Tensor, Stored]]) -> None:
    """One buffer is read while the other is copied. The copies stay on the caller's thread, and so its stream."""
    pinned = any(tensor.is_cuda for tensor, _ in wanted)
    bounces = [
        torch.empty(BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(2)
    ]
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []
    with ThreadPoolExecutor(1) as reader:
        for number, load in enumerate(_loads(part for one in wanted for part in _slices(*one))):
            rooms = [bounces[number % 2][place] for _, _, place in load]
            reading = reader.submit(_fill, file, [stored.offset for _, stored, _ in load], rooms)
            for target, source in copies:
                target.copy_(source)
            copies = [
                (part, room.view(stored.dtype).as_strided(part.shape, stored.strides))
                for (part, stored, _), room in zip(load, rooms, strict=True)
            ]
            reading.result()
    for target, source in copies:
        target.copy_(source)


def read(file: File, wanted: Iterable[tuple[torch.Tensor, Stored]]) -> None:
    """Fills each tensor. The network fills those on the CPU that are laid out as in the file, all at once."""
    direct, others, end = [], [], 0
    for tensor, stored in sorted(
        (one for one in wanted if one[0].numel()), key=lambda one: one[0].data_ptr()
    ):
        if tensor.is_meta:
            raise ValueError("a tensor on the meta device has no memory to load into")
        same = (
            _is_plain(tensor)
            and stored.dtype == tensor.dtype
            and stored.extent(tensor.shape) == tensor.nbytes
        )
        # Tied weights share their memory.
        if same and tensor.data_ptr() >= end:
            direct.append((tensor, stored))
            end = tensor.data_ptr() + tensor.nbytes
        else:
            others.append((tensor.detach(), stored))
    for some in (direct, others):
        some.sort(key=lambda one: one[1].offset)
    _fill(file, [stored.offset for _, stored in direct], [tensor for tensor, _ in direct])
    if others:
        _read_bouncing(file, others)
