"""Datasets whose samples are whole files, or ranges of large ones.

Their indexes are arrays, which forked workers share for good. Counting references would copy a list's pages.
"""

import abc
import errno
import fnmatch
import operator
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._client import Client
from .._values import AnyPath, Buffer, Range, path_text

# How many directories are listed at once.
_LISTERS = 8


class Sample(NamedTuple):
    """What a dataset gives its `transform`."""

    number: int
    """Its index in the dataset."""
    path: str
    data: torch.Tensor
    """Its bytes, as `uint8`."""


class _Paths:
    def __init__(self, paths: Iterable[str]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._text = b"".join(encoded)
        self._edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._text[self._edges[index] : self._edges[index + 1]])


class Source(torch.utils.data.Dataset[Any], abc.ABC):
    """What the datasets share. A `DataLoader` has each of its batches read at once."""

    def __init__(self, client: Client, transform: Callable[[Sample], Any] | None) -> None:
        self._client = client
        self._transform = transform

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _locate(self, number: int) -> tuple[str, int, int]:
        """The path, the offset and the length."""

    def _wanted(self, path: str, offset: int, length: int) -> Range:
        return Range(path, offset, length)

    def _checked(self, number: int) -> int:
        if not -len(self) <= (number := operator.index(number)) < len(self):
            raise IndexError(f"there is no sample {number} among {len(self)}")
        return number % len(self)

    def path(self, number: int) -> str:
        """The file that holds a sample."""
        return self._locate(self._checked(number))[0]

    def _read(self, places: Sequence[tuple[str, int, int]], buffers: Sequence[Buffer]) -> None:
        counts = self._client.read_many_into([self._wanted(*place) for place in places], buffers)
        for (path, _, length), count in zip(places, counts, strict=True):
            if count != length:
                raise OSError(errno.EIO, "the file has shrunk since the dataset was made", path)

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        numbers = [self._checked(number) for number in numbers]
        places = [self._locate(number) for number in numbers]
        buffers = [np.empty(length, np.uint8) for _, _, length in places]
        self._read(places, buffers)
        samples = map(Sample, numbers, (path for path, _, _ in places), map(torch.from_numpy, buffers))
        return list(map(self._transform, samples) if self._transform else samples)

    def __getitem__(self, number: int) -> Any:
        return self.__getitems__([number])[0]


def _walk(client: Client, root: str, patterns: Sequence[str]) -> Iterator[tuple[str, int]]:
    """The matching files below `root`, with their sizes. It follows links, but not round a loop."""

    def visit(place: tuple[str, tuple[tuple[int, int], ...]]) -> tuple[list[Any], list[tuple[str, int]]]:
        (directory, above), directories, files = place, [], []
        for name, attributes in client.stat_dir(directory).items():
            if name.startswith("."):
                continue
            path = posixpath.join(directory, name)
            matches = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            # A link to nowhere is an error only if it should have been a sample.
            if stat.S_ISLNK(attributes.st_mode) and (matches or client.exists(path)):
                attributes = client.stat(path)
            if stat.S_ISREG(attributes.st_mode) and matches:
                files.append((path, attributes.st_size))
            elif stat.S_ISDIR(attributes.st_mode) and identity(attributes) not in above:
                directories.append((path, (*above, identity(attributes))))
        return directories, files

    identity = operator.attrgetter("st_dev", "st_ino")
    level = [(root, (identity(client.stat(root)),))]
    with ThreadPoolExecutor(_LISTERS) as listers:
        while level:
            visits, level = listers.map(visit, level), []
            for directories, files in visits:
                level += directories
                yield from files


class Files(Source):
    """Each file below `root` whose name matches a `pattern` is a sample, in the order of the paths' bytes.

    Names that start with a dot are left out. A sample is a `Sample`, or what `transform` makes of that.
    """

    def __init__(
        self,
        client: Client,
        root: AnyPath,
        pattern: str | Sequence[str] = "*",
        *,
        transform: Callable[[Sample], Any] | None = None,
    ) -> None:
        super().__init__(client, transform)
        root = path_text(root)
        found = sorted(
            _walk(client, root, [pattern] if isinstance(pattern, str) else pattern),
            key=lambda file: os.fsencode(file[0]),
        )
        if not found:
            raise FileNotFoundError(errno.ENOENT, f"no file matches {pattern!r}", root)
        self._paths = _Paths(path for path, _ in found)
        self._sizes = np.array([size for _, size in found], np.int64)

    def __len__(self) -> int:
        return len(self._sizes)

    def _locate(self, number: int) -> tuple[str, int, int]:
        return self._paths[number], 0, int(self._sizes[number])

    def _wanted(self, path: str, offset: int, length: int) -> Range:
        # With no length, a file that has grown is refused, and not cut short.
        return Range(path)


class Records(Source):
    """Each record of some large files is a sample, in the order of `paths`.

    Either each file holds `header` bytes and then records of `size` bytes, or `index` has for each file the
    offset and the length of each record, as an array of shape (records, 2).
    """

    def __init__(
        self,
        client: Client,
        paths: AnyPath | Iterable[AnyPath],
        size: int | None = None,
        *,
        header: int = 0,
        index: Iterable[ArrayLike] | None = None,
        transform: Callable[[Sample], Any] | None = None,
    ) -> None:
        super().__init__(client, transform)
        if (size is None) == (index is None):
            raise ValueError("give either the size of a record or an index")
        if header < 0 or (size is not None and size < 1):
            raise ValueError("the size must be positive, and the header must not be negative")
        names = [
            path_text(path) for path in ([paths] if isinstance(paths, str | bytes | os.PathLike) else paths)
        ]
        with ThreadPoolExecutor(_LISTERS) as listers:
            sizes = [attributes.st_size for attributes in listers.map(client.stat, names)]
        self._paths, self._size, self._header = _Paths(names), size or 0, header
        self._index: NDArray[np.int64] | None = None
        if index is None:
            counts = [self._count(name, length) for name, length in zip(names, sizes, strict=True)]
        else:
            if len(index := list(index)) != len(names):
                raise ValueError(f"there are {len(names)} files, and {len(index)} indexes")
            tables = list(map(self._table, names, sizes, index))
            counts, self._index = (
                list(map(len, tables)),
                np.concatenate([np.empty((0, 2), np.int64), *tables]),
            )
        self._firsts = np.cumsum([0, *counts], dtype=np.int64)

    def _count(self, path: str, length: int) -> int:
        count, rest = divmod(length - self._header, self._size)
        if rest or count < 0:
            raise ValueError(
                f"{path!r} has {length} bytes: not {self._header} and then whole records of {self._size}"
            )
        return count

    @staticmethod
    def _table(path: str, length: int, records: ArrayLike) -> NDArray[np.int64]:
        table = np.asarray(records)
        if table.size and (table.shape[1:] != (2,) or table.dtype.kind not in "iu"):
            raise ValueError(f"the index of {path!r} is not whole numbers of shape (records, 2)")
        table = table.astype(np.int64).reshape(-1, 2)
        if (table < 0).any() or (table[:, 1] > length - table[:, 0]).any():
            raise ValueError(f"the index of {path!r} reaches outside its {length} bytes")
        return table

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _locate(self, number: int) -> tuple[str, int, int]:
        file = int(self._firsts.searchsorted(number, "right")) - 1
        if self._index is not None:
            return self._paths[file], int(self._index[number, 0]), int(self._index[number, 1])
        return self._paths[file], self._header + (number - int(self._firsts[file])) * self._size, self._size
