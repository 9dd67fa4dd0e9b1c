"""Storage for `torch.distributed.checkpoint`: each rank's tensors as raw bytes in one file.

The index holds the pickled `Metadata`. Its `storage_data` maps each item to a rank, an offset, a type and a
shape. Bytes have the type `uint8`.
"""

import dataclasses
import errno
import io
import itertools
import math
import os
import pickle
import threading
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from .._client import Client
from .._file import File
from .._values import AnyPath, path_text
from . import _tensors
from ._commit import Save, data_folder, is_void
from ._stock import StockFiles

# A planner may make a tensor for each item that it is asked about, so it is asked about this much at a time.
_RESOLVE_BYTES = 1 << 30


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Storage:
    def __init__(self, client: Client, path: AnyPath) -> None:
        self._client = client
        self.reset(path)

    def reset(self, checkpoint_id: AnyPath | None = None) -> None:
        if checkpoint_id is not None:
            self.checkpoint_id = path_text(checkpoint_id).rstrip("/") or "/"

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)


class CheckpointWriter(_Storage, StorageWriter):
    """The `storage_writer` of `save` and `async_save`.

    The checkpoint at `path` appears whole and durable, or not at all. Until then, one that is already there
    stays whole, be it this writer's or PyTorch's own. Without `overwrite`, that is an error.
    """

    def __init__(self, client: Client, path: AnyPath, *, overwrite: bool = True) -> None:
        super().__init__(client, path)
        self._overwrite = overwrite
        # By thread, since asynchronous saves that overlap may share a writer.
        self._saves: dict[int, Save] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("with use_collectives=False, no rank could tell when the checkpoint is whole")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(getattr(plan, "usable", True) for plan in plans):
            raise ValueError("a cached plan names the files of an earlier save; turn enable_plan_caching off")
        save = self._saves[threading.get_ident()] = Save(self._client, self.checkpoint_id, self._overwrite)
        return [
            dataclasses.replace(plan, storage_data=(save.folder, rank)) for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        (folder, rank), results = plan.storage_data, []
        with self._client.open(f"{folder}/{rank}", "xb") as file:
            writer = _tensors.Writer(file)
            for item in plan.items:
                offset, data = file.tell(), planner.resolve_data(item)
                if isinstance(data, torch.Tensor):
                    writer.write(data)
                    place = (rank, offset, data.dtype, tuple(data.shape))
                else:
                    place = (rank, offset, torch.uint8, (file.write(data.getbuffer()),))
                results.append(WriteResult(item.index, file.tell() - offset, place))
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for result in itertools.chain(*results)}
        save = self._saves.pop(threading.get_ident())
        save.commit(pickle.dumps(metadata, 5))
        try:
            save.clean_up()
        except OSError as error:
            warnings.warn(
                f"the checkpoint is saved, but older data could not be removed: {error}", stacklevel=1
            )


class CheckpointReader(_Storage, StorageReader):
    """The `storage_reader` of `load`, for any number of ranks. Like PyTorch's own, it unpickles what it reads."""

    def read_metadata(self) -> Metadata:
        # With `**kwargs`, a failure would be retried as if each rank had its own index.
        path = self.checkpoint_id
        # Listed first: a save puts its index in place before it removes these.
        stock = StockFiles(self._client, path)
        if not stock.metadata or self._client.exists(f"{path}/index"):
            with self._client.open(f"{path}/index", "rb") as index:
                self._folder = data_folder(index)
                if not is_void(index, self._folder, stock):
                    metadata: Metadata = pickle.loads(index.read())
                    return metadata
        raise ValueError(
            f"the last save to {path!r} was by PyTorch's own writer, as {stock.metadata[-1]!r} shows; "
            "load it with PyTorch's own reader"
        )

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._places: dict[MetadataIndex, tuple[int, int, torch.dtype, tuple[int, ...]]] = (
            metadata.storage_data
        )

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._folder)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise OSError(
                errno.ESTALE, "the checkpoint was replaced while it was being loaded", self.checkpoint_id
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_rank = defaultdict(list)
        for item in plan.items:
            by_rank[self._places[item.storage_index][0]].append(item)
        for rank, items in by_rank.items():
            with self._client.open(f"{self.checkpoint_id}/{self._folder}/{rank}", "rb") as file:
                while items:
                    count = size = 0
                    while count < len(items) and size < _RESOLVE_BYTES:
                        size += (
                            math.prod(items[count].lengths)
                            * self._places[items[count].storage_index][2].itemsize
                        )
                        count += 1
                    self._read_items(file, items[:count], planner)
                    del items[:count]
        return _done(None)

    def _read_items(self, file: File, items: list[ReadItem], planner: LoadPlanner) -> None:
        wanted = []
        for item in items:
            _, offset, dtype, shape = self._places[item.storage_index]
            strides = _tensors.dense_strides(shape)
            if item.type == LoadItemType.BYTE_IO:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                tensor = planner.resolve_tensor(item)
                if tensor.shape != tuple(item.lengths):
                    raise ValueError(
                        f"{item.storage_index.fqn!r} has the shape {item.lengths}, and not {tensor.shape}"
                    )
                offset += dtype.itemsize * sum(map(int.__mul__, item.storage_offsets, strides))
            wanted.append((tensor, _tensors.Stored(offset, dtype, strides)))
        _tensors.read(file, wanted)
        for item, (tensor, _) in zip(items, wanted, strict=True):
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(tensor.numpy().data))
            else:
                planner.commit_tensor(item, tensor)
