"""Batches of raw bytes, read ahead by threads into reused buffers and copied to the device meanwhile."""

import collections
import itertools
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from .. import _process
from .._client import Client
from ._batches import Batches
from ._datasets import Source


@dataclass(frozen=True)
class Batch:
    """Some samples, end to end. If they have one size, `data.view(len(batch), -1)` has a row for each."""

    numbers: list[int]
    """Their indexes in the dataset."""
    sizes: list[int]
    data: torch.Tensor
    """Their bytes, as `uint8`, on the feed's device."""

    def __len__(self) -> int:
        return len(self.numbers)

    def samples(self) -> tuple[torch.Tensor, ...]:
        """A view of each."""
        return tuple(torch.split(self.data, self.sizes))


class _Memory:
    """A buffer that is pinned for the GPU if need be, and registered with any RDMA NIC."""

    def __init__(self, client: Client, size: int, pinned: bool) -> None:
        self.array = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned).numpy()
        self.registration = client._connection().register(self.array.data)
        self.process = _process.current


class Feed:
    """Iterates over the rest of the epoch of `batches`, and then starts the next one.

    Up to `prefetch` batches are on their way. The network fills a host buffer, which for a CUDA device is
    pinned and copied on a stream of its own. A buffer is reused only once no tensor refers to it. The
    dataset's `transform` is not applied: use a `DataLoader` for work on the CPU.
    """

    def __init__(
        self,
        dataset: Source,
        batches: Batches,
        *,
        device: torch.device | str | int = "cpu",
        prefetch: int = 4,
    ) -> None:
        if prefetch < 1:
            raise ValueError("prefetch must be at least 1")
        if batches._count != len(dataset):
            raise ValueError("the batches are those of another dataset")
        self._dataset, self._batches, self._prefetch = dataset, batches, prefetch
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]
        # The loop's variable holds one more batch while the next is handed over.
        self._spare: collections.deque[_Memory] = collections.deque(maxlen=prefetch + 2)

    def __len__(self) -> int:
        return len(self._batches)

    def _take(self, size: int) -> _Memory:
        try:
            while len((memory := self._spare.pop()).array) < size or memory.process is not _process.current:
                pass
        except IndexError:
            # The margin lets it serve batches of samples that vary in size.
            memory = _Memory(self._dataset._client, size + size // 4 + 1, self._stream is not None)
        return memory

    def _load(self, numbers: list[int]) -> Batch:
        places = [self._dataset._locate(number) for number in numbers]
        sizes = [length for _, _, length in places]
        memory = self._take(sum(sizes))
        # The tensor's storage owns this view, so the view goes with the last tensor that shares it.
        view = memory.array[: sum(sizes)]
        weakref.finalize(view, self._spare.append, memory).atexit = False
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self._dataset._read(places, [view.data[start:end] for start, end in edges])
        host = torch.from_numpy(view)
        if self._stream is None:
            return Batch(numbers, sizes, host.to(self._device))
        with torch.cuda.stream(self._stream):
            data = host.to(self._stream.device, non_blocking=True)
        self._stream.synchronize()
        return Batch(numbers, sizes, data)

    def _ahead(self) -> Iterator[Batch]:
        # A new thread would otherwise make a context on device 0, from every rank.
        select = None if self._stream is None else partial(torch.cuda.set_device, self._stream.device)
        readers, order = ThreadPoolExecutor(self._prefetch, "sheen-feed", select), iter(self._batches)
        loading: collections.deque[Future[Batch]] = collections.deque()

        def top_up() -> None:
            for numbers in itertools.islice(order, self._prefetch - len(loading)):
                loading.append(readers.submit(self._load, numbers))

        try:
            top_up()
            while loading:
                batch = loading.popleft().result()
                top_up()
                if self._stream is not None:
                    # Or the allocator could give its memory to the next copy while a kernel still reads it.
                    batch.data.record_stream(torch.cuda.current_stream(self._stream.device))
                yield batch
        finally:
            readers.shutdown(wait=False, cancel_futures=True)

    def __iter__(self) -> Iterator[Batch]:
        return self._batches.follow(self._ahead())
