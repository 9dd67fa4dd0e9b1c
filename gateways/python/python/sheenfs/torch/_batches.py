"""The order of the samples, each rank's share of it, and how far training has got."""

import hashlib
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

_T = TypeVar("_T")
_ROUNDS = 8


def _shuffled(places: NDArray[np.uint64], count: int, seed: int, epoch: int) -> NDArray[np.uint64]:
    """The samples at `places` of a permutation of `count`, with no memory for the others.

    A Feistel network permutes the numbers of twice `half` bits, and is applied until the result is in range.
    A saved position refers to this order, so it can never change. That rules out a library's generator.
    """
    half = np.uint64(max((count - 1).bit_length() + 1, 8) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * _ROUNDS), "<u8")
    numbers, pending = places.copy(), np.arange(len(places))
    while len(pending):
        left, right = numbers[pending] >> half, numbers[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> np.uint64(32) & mask)
        numbers[pending] = left << half | right
        pending = pending[numbers[pending] >= count]
    return numbers


class Batches(torch.utils.data.Sampler[list[int]]):
    """This rank's batches of a dataset: the `batch_sampler` of a `DataLoader`, or the order of a `Feed`.

    All ranks together take each sample once an epoch, with no padding. They take the same number of
    batches, unless there are too few samples left to give each rank one. With `drop_last`, every batch is
    full and the rest is left out. `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if batch_size < 1 or not 0 <= rank < world_size:
            raise ValueError(f"there are no batches of {batch_size} for rank {rank} of {world_size}")
        self._count, self._shuffle, self._seed = len(dataset), bool(shuffle), int(seed)
        self._rank, self._ranks, self._step, self._drop_last = (
            rank,
            world_size,
            batch_size * world_size,
            drop_last,
        )
        self._epoch = 0
        # How many samples of the epoch all ranks have been given.
        self._position = 0
        self._following = self._unfollowed = False

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless that is the current one."""
        if epoch != self._epoch:
            self._epoch, self._position, self._unfollowed = epoch, 0, False

    def _shares(self) -> Iterator[tuple[range, int]]:
        """This rank's places in the order, each with the position after its step."""
        position = self._position
        while (left := self._count - position) >= (self._step if self._drop_last else 1):
            taken = min(left, self._step)
            if not self._drop_last and 0 < left - taken < self._ranks <= left - self._ranks:
                # It leaves the last step a sample for each rank.
                taken = left - self._ranks
            share = range(position + self._rank, position + taken, self._ranks)
            position += taken
            if share:
                yield share, position

    def __len__(self) -> int:
        """The batches that are left of the epoch."""
        left = self._count - self._position
        steps, rest = divmod(left, self._step)
        if self._drop_last or not rest:
            return steps
        return steps + (rest > self._rank or (steps > 0 and self._step + rest >= 2 * self._ranks))

    def __iter__(self) -> Iterator[list[int]]:
        self._unfollowed |= not self._following
        epoch = self._epoch
        for share, _ in self._shares():
            places = np.arange(share.start, share.stop, share.step, dtype=np.uint64)
            yield (_shuffled(places, self._count, self._seed, epoch) if self._shuffle else places).tolist()

    def follow(self, loader: Iterable[_T]) -> Iterator[_T]:
        """Yields the rest of the epoch from a loader that uses these batches, and then starts the next epoch.

        A loader reads ahead, so only this can tell which batches the training loop has had.
        """
        if not getattr(loader, "in_order", True):
            raise ValueError("a loader with in_order=False has no position to resume from")
        self._following, self._unfollowed = True, False
        try:
            for (_, position), batch in zip(self._shares(), loader, strict=True):
                self._position = position
                yield batch
            self.set_epoch(self._epoch + 1)
        finally:
            self._following = False

    def _order(self) -> dict[str, int]:
        return {"version": 1, "samples": self._count, "shuffle": self._shuffle, "seed": self._seed}

    def state_dict(self) -> dict[str, int]:
        """The same on every rank. It may be loaded with another batch size or number of ranks."""
        if self._unfollowed:
            raise RuntimeError("the position is unknown; iterate over batches.follow(loader)")
        return self._order() | {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for name, ours in self._order().items():
            if state[name] != ours:
                raise ValueError(f"the state was saved with {name} {state[name]}, and here it is {ours}")
        if not 0 <= state["position"] <= self._count:
            raise ValueError(f"the position {state['position']} lies outside the dataset")
        self._epoch, self._position, self._unfollowed = state["epoch"], state["position"], False
