"""Checkpoints, safetensors, and the example that trains."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import ranks
import safetensors.torch
import sheenfs
import torch
import torch.distributed.checkpoint as dcp
from lab import SHEEN, need, put, python, run
from sheenfs.torch import CheckpointReader, CheckpointWriter, load_safetensors
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter


def save(client, path, state, **options):
    dcp.save(state, storage_writer=CheckpointWriter(client, path, **options))


def load(client, path, state):
    dcp.load(state, storage_reader=CheckpointReader(client, path))
    return state


def test_two_ranks_save_and_one_loads_what_a_killed_rank_left_whole(cluster, client, top, tmp_path):
    with contextlib.ExitStack() as stack:
        command = [sys.executable, ranks.__file__, cluster.config, path := f"{top}/c", tmp_path / "store"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = [
            stack.enter_context(subprocess.Popen([*command, str(rank)], **pipes)) for rank in range(2)
        ]
        for process in processes:
            stack.callback(process.kill)
        logs = [process.communicate(timeout=120)[0] for process in processes]
    assert all("saved twice" in log for log in logs), logs
    assert [process.returncode for process in processes][1] == -signal.SIGKILL and processes[0].returncode
    assert len(client.listdir(path)) == 3
    state = load(client, path, ranks.weights(0) | {"step": 0})
    assert state.pop("step") == 2
    torch.testing.assert_close(state, ranks.weights(2), rtol=0, atol=0)
    save(client, path, state)
    assert len(client.listdir(path)) == 2


class Died(BaseException):
    pass


class Mortal(sheenfs.Client):
    """It changes nothing once it has made `changes` changes."""

    changes = 0

    def _connection(self):
        real, client = super()._connection(), self

        class Counted:
            def __getattr__(self, name):
                client.changes -= name in ("open", "mkdir", "rename", "remove", "rmdir")
                if client.changes < 0:
                    raise Died
                return getattr(real, name)

        return Counted()


def test_a_save_that_dies_at_any_step_leaves_the_old_checkpoint_or_the_new(client, top):
    mortal, seen = Mortal(client._config, 60), set()
    for fresh in (True, False):
        for changes in range(100):
            mortal.changes, path = changes, f"{top}/{fresh}.{changes}"
            if not fresh:
                save(client, path, {"t": torch.zeros(20_000)})
            with contextlib.suppress(Died, CheckpointException):
                save(mortal, path, {"t": torch.ones(20_000)})
            found = (
                load(client, path, {"t": torch.empty(20_000)})["t"].mean().item()
                if client.exists(path)
                else None
            )
            seen.add((fresh, found))
            save(client, path, {"t": torch.ones(1)})
            assert len(client.listdir(path)) == 2 and not [
                name for name in client.listdir(top) if name[0] == "."
            ]
            if mortal.changes >= 0:
                break
    assert seen == {(True, None), (True, 1), (False, 0), (False, 1)}


class Folder:
    """A checkpoint's folder that both kinds of writer save to. A checkpoint is one number."""

    def __init__(self, client, path):
        self.client = client
        self.path = path
        self._stock = {"path": f"sheen://{path}", "cluster": client._config}

    def save(self, kind, number):
        state = {"t": torch.full([9], number)}
        if kind in ("stock", "ranks"):
            dcp.save(state, storage_writer=FsspecWriter(**self._stock), use_collectives=kind == "stock")
        elif kind == "sheen":
            save(self.client, self.path, state)
        else:
            self._save_as_released(state)

    def _save_as_released(self, state):
        """As version 0.1.0: the index ends with its pickle, and PyTorch's files stay."""
        save(self.client, staged := f"{self.path}.staged", state)
        self.client.makedirs(self.path, exist_ok=True)
        (index,) = self.client.read_many([f"{staged}/index"])
        put(self.client, f"{staged}/index", index[: index.rindex(pickle.STOP) + 1])
        for name in sorted(self.client.listdir(staged)):
            self.client.rename(f"{staged}/{name}", f"{self.path}/{name}")
        self.client.rmdir(staged)

    def load(self):
        """What `CheckpointReader` and PyTorch's own reader return, with None for an error."""
        numbers = []
        for reader in (CheckpointReader(self.client, self.path), FsspecReader(**self._stock)):
            try:
                dcp.load(state := {"t": torch.full([9], -1)}, storage_reader=reader)
                numbers.append(state["t"].unique().item())
            except CheckpointException:
                numbers.append(None)
        return tuple(numbers)


@pytest.mark.parametrize("stock", ["stock", "ranks"])
def test_no_reader_returns_what_the_other_writer_replaced(client, top, stock):
    folder = Folder(client, top)
    put(client, f"{top}/notes", b"")
    for number in (0, 2):
        folder.save(stock, number)
        assert folder.load() == (None, number)
        with pytest.raises(CheckpointException, match="PyTorch's own reader"):
            load(client, top, {"t": torch.zeros(9)})
        with pytest.raises(CheckpointException, match="a checkpoint already"):
            save(client, top, {"t": torch.zeros(9)}, overwrite=False)
        folder.save("sheen", number + 1)
        assert folder.load() == (number + 1, None)
        assert sorted(client.listdir(top))[1:] == ["index", "notes"]


def test_stock_load_through_a_mount_fails_once_its_checkpoint_is_replaced(mount, top):
    script = """
        import pytest, torch, torch.distributed.checkpoint as dcp
        from sheenfs.torch import CheckpointWriter
        dcp.save({"t": torch.zeros(9)}, checkpoint_id=args[1])
        dcp.save({"t": torch.ones(9)}, storage_writer=CheckpointWriter(sheenfs.connect(args[0]), args[1]))
        with pytest.raises(dcp.CheckpointException, match="metadata"):
            dcp.load({"t": torch.empty(9)}, checkpoint_id=args[1])
    """
    run(python(script, mount, f"{mount}{top}/c"))


def test_a_stock_save_that_dies_at_its_commit_revives_nothing(client, top):
    folder = Folder(client, top)
    folder.save("sheen", 0)
    folder.save("stock", 1)
    client.rename(f"{top}/.metadata", f"{top}/.metadata.tmp")
    assert folder.load() == (None, None)


def test_released_checkpoints_load_unless_they_were_replaced(client, top):
    folder = Folder(client, top)
    folder.save("released", 0)
    assert folder.load() == (0, None)
    folder.save("stock", 1)
    assert folder.load() == (None, 1)
    # A copy of the folder may well make the index last.
    put(client, f"{top}/index", *client.read_many([f"{top}/index"]))
    assert folder.load() == (None, 1)
    folder.save("released", 2)
    assert folder.load()[0] == 2


@pytest.mark.parametrize(
    "history", ["stock", "ranks stock", "sheen stock", "released stock", "stock released"]
)
def test_a_save_over_a_stock_checkpoint_that_dies_at_any_step_leaves_the_old_or_the_new(client, top, history):
    mortal = Mortal(client._config, 60)
    outcomes = []
    for changes in range(100):
        folder = Folder(client, f"{top}/{changes}")
        for number, kind in enumerate(history.split()):
            folder.save(kind, number)
        before = folder.load()
        mortal.changes = changes
        with contextlib.suppress(Died, CheckpointException):
            save(mortal, folder.path, {"t": torch.full([9], 7)})
        outcomes.append(folder.load())
        if mortal.changes >= 0:
            break
    assert set(outcomes) <= {before, (number, None), (7, None)} and outcomes[-1] == (7, None)


@pytest.mark.parametrize("fresh", [True, False])
def test_saves_that_overlap_never_mix(client, top, fresh):
    def overtaken(other):
        class Slow(CheckpointWriter):
            def finish(self, metadata, results):
                other()
                super().finish(metadata, results)

        dcp.save({"n": 1}, storage_writer=Slow(client, f"{top}/c"))

    if not fresh:
        save(client, f"{top}/c", {"n": 0})
    with pytest.raises(CheckpointException, match="FileNotFoundError"):
        overtaken(lambda: save(client, f"{top}/c", {"n": 2}))
    assert load(client, f"{top}/c", {"n": 0}) == {"n": 2}
    if fresh:
        client.rename(f"{top}/c", f"{top}/moved")
    overtaken(lambda: (client.makedirs(f"{top}/c", exist_ok=True), put(client, f"{top}/c/notes", b"")))
    assert load(client, f"{top}/c", {"n": 0}) == {"n": 1} and client.exists(f"{top}/c/notes")


def test_tensors_of_any_kind_come_back(client, top, monkeypatch):
    monkeypatch.setattr(sheenfs.torch._tensors, "BOUNCE_BYTES", 4096)
    base = torch.rand(30, 40, 50)
    tensors = {"plain": base, "tied": base, "turned": base.permute(2, 0, 1), "scalar": torch.tensor(3)}
    tensors |= {"empty": torch.empty(0, 3), "odd": base[0, 0, :3] > 0.5, "half": base.bfloat16()[::2]}
    tensors |= {"conjugate": torch.rand(999, dtype=torch.cdouble).conj(), "long row": base.view(2, -1)[:, 1:]}
    writer = pickle.loads(pickle.dumps(CheckpointWriter(client, f"{top}/a/b")))
    dcp.save(tensors | {"nested": {"list": [1, "two"]}}, storage_writer=writer)
    targets = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    targets |= {
        "tied": targets["plain"],
        "half": torch.zeros(15, 40, 50),
        "turned": torch.zeros(40, 30, 50).permute(2, 1, 0),
    }
    state = load(client, f"{top}/a/b", targets | {"nested": {"list": None}})
    assert state.pop("nested") == {"list": [1, "two"]}
    torch.testing.assert_close(state, tensors, rtol=0, atol=0, check_dtype=False)


def test_what_is_no_whole_checkpoint_is_refused(client, top):
    save(client, top, {"t": torch.ones(9)})
    with pytest.raises(CheckpointException, match="a checkpoint already"):
        save(client, top, {"t": torch.zeros(9)}, overwrite=False)
    with client.open(f"{top}/{min(client.listdir(top))}/0", "r+b") as data:
        data.truncate(35)
    with pytest.raises(CheckpointException, match="truncated"):
        load(client, top, {"t": torch.zeros(9)})
    put(client, f"{top}/index", b"sheen checkpoint 2\n")
    for call in (save, load):
        with pytest.raises(CheckpointException, match="newer format"):
            call(client, top, {"t": torch.zeros(9)})


def test_safetensors_of_every_type(client, top):
    kinds = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    )
    tensors = {
        kind: (torch.rand(3, 7) * 99).to(getattr(torch, kind)) for kind in (*kinds.split(), "float8_e5m2")
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(2, 0)}
    put(client, f"{top}/w", data := safetensors.torch.save(tensors, {"format": "pt"}))
    assert safetensors.torch.save(load_safetensors(client, f"{top}/w"), {"format": "pt"}) == data
    into = {"float32": torch.zeros(3, 7, dtype=torch.float64), "not there": torch.zeros(1)}
    assert list(load_safetensors(client, f"{top}/w", into=into, strict=False)) == ["float32"]
    assert torch.equal(into["float32"], tensors["float32"].double())
    with pytest.raises(ValueError, match="none of the names"):
        load_safetensors(client, f"{top}/w", into={"model.int8": torch.zeros(3, 7)}, strict=False)
    with pytest.raises(ValueError, match="shape"):
        load_safetensors(client, f"{top}/w", into={"int8": torch.zeros(7, 3)}, strict=False)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a", r"from the file: \[\]; only in the file: \['b'\]"),
        ("abcd", r"from the file: \['c', 'd'\]; only in the file: \[\]"),
        ("ac", r"from the file: \['c'\]; only in the file: \['b'\]"),
    ],
)
def test_safetensors_names_must_match_unless_told_otherwise(client, top, names, cause):
    put(client, f"{top}/w", safetensors.torch.save({name: torch.ones(3) for name in "ab"}))
    into = {name: torch.zeros(3) for name in names}
    with pytest.raises(ValueError, match=cause):
        load_safetensors(client, f"{top}/w", into=into)
    assert not any(tensor.any() for tensor in into.values())
    filled = load_safetensors(client, f"{top}/w", into=into, strict=False)
    assert set(filled) == {name for name in names if into[name].all()} == set(names) & set("ab")
    assert len(load_safetensors(client, f"{top}/w", into={name: torch.zeros(3) for name in "ab"})) == 2


def test_a_damaged_safetensors_file_is_named(client, top):
    def file(header, size=8):
        return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + bytes(size)

    good = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    for data, cause in [
        (b"", "truncated"),
        (file({"t": good})[:20], "truncated"),
        (file({"t": good})[:-1], "truncated.*'t' ends at"),
        (file({"t": good}, 9), "goes on"),
        (b"version https://git-lfs", "length of a header"),
        (b"\1" + bytes(7) + b"{", "Expecting"),
        (file([]), "no JSON object"),
        (file({"t": good, "u": good}), "overlap"),
        (file({"t": good | {"shape": [2**60]}}), "does not fit"),
        (file({"t": good | {"shape": [-2, -1]}}), "malformed"),
        (file({"t": good | {"dtype": "F3"}}), "F3"),
    ]:
        put(client, f"{top}/w", data)
        with pytest.raises(ValueError, match=f"{top}/w.*{cause}"):
            load_safetensors(client, f"{top}/w")


def test_gpt2_loads_to_identical_tensors(cluster, client, mount, top):
    from huggingface_hub import hf_hub_download

    try:
        files = [
            hf_hub_download("openai-community/gpt2", name) for name in ("config.json", "model.safetensors")
        ]
    except OSError as error:
        need(f"the model openai-community/gpt2 ({error})", False)
    for path in files:
        with open(path, "rb") as source, client.open(f"{top}/{Path(path).name}", "wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)
    script = """
        import safetensors.torch, sheenfs.torch, torch, transformers
        original = safetensors.torch.load_file(args[0])
        native = sheenfs.torch.load_safetensors(sheenfs.connect(args[1]), args[2] + "/model.safetensors")
        mounted = transformers.GPT2Model.from_pretrained(args[1] + args[2]).state_dict()
        assert native.keys() == original.keys() and len(mounted) == 148
        assert all(torch.equal(original[name], tensor) for name, tensor in [*native.items(), *mounted.items()])
    """
    run(python(script, files[1], mount, top))


def test_the_example_resumes_to_the_same_weights(tmp_path):
    example = Path(__file__).parents[2] / "examples/run"
    done = run(
        [example, tmp_path, "--steps=120"], env=os.environ | {"SHEEN": SHEEN, "PYTHON": sys.executable}
    )
    assert "resuming at step" in done.stdout and "the same weights" in done.stdout


def test_saves_that_share_a_writer_commit_their_own_data(client, top):
    writer, waiting, go = (
        CheckpointWriter(client, top),
        threading.Semaphore(0),
        [threading.Event() for _ in "ab"],
    )

    class Held(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            waiting.release()
            assert go[int(self.state_dict["t"][0])].wait(60)
            return super().resolve_data(write_item)

    saves = []
    for number in range(2):
        saves.append(dcp.async_save({"t": torch.full([9], number)}, storage_writer=writer, planner=Held()))
        assert waiting.acquire(timeout=60)
    for number in range(2):
        go[number].set()
        saves[number].result(60)
        assert load(client, top, {"t": torch.full([9], 7)})["t"].tolist() == [number] * 9


def test_a_tensor_that_was_saved_can_still_be_freed(client, top):
    save(client, top, {"t": (tensor := torch.ones(9))})
    tensor.untyped_storage().resize_(4)
    with pytest.raises(CheckpointException, match="shrunk"):
        load(client, top, {"t": tensor})
