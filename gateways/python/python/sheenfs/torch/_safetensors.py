"""Loading a safetensors file."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._client import Client
from .._file import File
from .._values import AnyPath
from . import _tensors

# The format's own limit.
_MAX_HEADER = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
} | {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def _describe(name: str, entry: Any, base: int, size: int) -> tuple[list[int], _tensors.Stored]:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)
        ):
            dtype = getattr(torch, _DTYPES.get(kind, ""), None)
        case _:
            raise ValueError(f"the entry of {name!r} is malformed")
    if dtype is None:
        raise ValueError(f"{name!r} has the type {kind}, which PyTorch lacks")
    # PyTorch counts a pair of 4-bit numbers as one element.
    if kind == "F4" and shape and shape[-1] % 2 == 0:
        shape[-1] //= 2
    if end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name!r} has {end - start} bytes, which does not fit its shape")
    if base + end > size:
        raise ValueError(f"it is truncated: it has {size} bytes, and {name!r} ends at {base + end}")
    return shape, _tensors.Stored(base + start, dtype, _tensors.dense_strides(shape))


def _contents(file: File) -> dict[str, tuple[list[int], _tensors.Stored]]:
    size, length = file.size, int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER:
        raise ValueError("it does not start with the length of a header")
    if 8 + length > size:
        raise ValueError(f"it is truncated: it has {size} bytes, and ends within its header")
    if not isinstance(header := json.loads(file.read(length).decode()), dict):
        raise ValueError("its header is no JSON object")  # noqa: TRY004
    header.pop("__metadata__", None)
    contents = {name: _describe(name, entry, 8 + length, size) for name, entry in header.items()}
    # With no overlap, the tensors take no more memory than the file has bytes.
    end = 0
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if start != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end = stop
    if 8 + length + end != size:
        raise ValueError("it goes on after its last tensor")
    return contents


def _check_names(path: str, stored: Collection[str], wanted: Collection[str], strict: bool) -> None:
    missing = sorted(name for name in wanted if name not in stored)
    unexpected = sorted(name for name in stored if name not in wanted)
    if stored and len(unexpected) == len(stored):
        problem = f"none of the names in {path!r} is wanted"
    elif strict and (missing or unexpected):
        problem = f"the names in {path!r} do not match, which only strict=False allows"
    else:
        return
    raise ValueError(f"{problem}; missing from the file: {missing}; only in the file: {unexpected}")


def load_safetensors(
    client: Client,
    path: AnyPath,
    *,
    device: torch.device | str | int = "cpu",
    into: Mapping[str, torch.Tensor] | None = None,
    strict: bool = True,
) -> dict[str, torch.Tensor]:
    """Reads a file's tensors in parallel, and returns them by name.

    With `into`, such as a model's `state_dict()`, it fills those tensors in place, converting the type if need
    be. Both sides must have the same names, or without `strict` at least one in common. Other names, a wrong
    shape or a damaged file raise `ValueError` before any tensor is filled.
    """
    with client.open(path, "rb") as file:
        try:
            contents = _contents(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file.name!r} is not a whole safetensors file: {error}") from None
        if into is not None:
            _check_names(file.name, contents, into, strict)
        tensors = {}
        for name, (shape, stored) in contents.items():
            if into is None:
                tensors[name] = torch.empty(shape, dtype=stored.dtype, device=device)
            elif name in into:
                if list(into[name].shape) != shape:
                    raise ValueError(
                        f"{name!r} has the shape {shape} in the file, and {list(into[name].shape)} here"
                    )
                tensors[name] = into[name]
        _tensors.read(file, [(tensor, contents[name][1]) for name, tensor in tensors.items()])
        return tensors
