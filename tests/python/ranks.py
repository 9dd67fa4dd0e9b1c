"""One of two ranks that save a sharded checkpoint: CONFIG PATH STORE RANK."""

import os
import signal
import sys
from datetime import timedelta

import sheenfs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sheenfs.torch import CheckpointReader, CheckpointWriter
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def weights(step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.rand(1001, 515, generator=generator) for name in ("rows", "columns", "copied")}


class Fatal(dcp.DefaultSavePlanner):
    resolved = 0

    def resolve_data(self, write_item):
        self.resolved += 1
        if dist.get_rank() == 1 and self.resolved == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().resolve_data(write_item)


def main(config, path, store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, int(rank))
    client, mesh = sheenfs.connect(config), init_device_mesh("cpu", (2,))

    def state(step, rows=0):
        whole = weights(step)
        shards = {"rows": Shard(rows), "columns": Shard(1 - rows)}
        return (
            whole
            | {name: distribute_tensor(whole[name], mesh, [how]) for name, how in shards.items()}
            | {"step": step}
        )

    dcp.save(state(1), storage_writer=CheckpointWriter(client, path))
    dcp.async_save(state(2), storage_writer=CheckpointWriter(client, path)).result(60)
    dcp.load(resharded := state(0, rows=1), storage_reader=CheckpointReader(client, path))
    assert all(torch.equal(resharded[name].full_tensor(), weights(2)[name]) for name in ("rows", "columns"))
    print("saved twice", flush=True)
    dcp.save(state(3), storage_writer=CheckpointWriter(client, path), planner=Fatal())


if __name__ == "__main__":
    main(*sys.argv[1:])
