"""Trains a small model to predict the next byte of Python's standard library.

It streams its records from Sheen, saves a checkpoint in the background every few steps, and resumes from
the last one. Kill it at any time: the final weights are the same.
"""

import argparse
import hashlib
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import sheenfs
import torch
from sheenfs.torch import Batches, CheckpointReader, CheckpointWriter, Feed, Records
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save

CORPUS = "/example/corpus"
RECORD = 65
SAVE_EVERY = 20


def make_corpus(client: sheenfs.Client) -> None:
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    client.makedirs("/example", exist_ok=True)
    with client.open(f"{CORPUS}.new", "wb") as file:
        file.write(text[: len(text) - len(text) % RECORD])
    client.rename(f"{CORPUS}.new", CORPUS)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, 32)
        self.recurrent = torch.nn.GRU(32, 96, batch_first=True)
        self.output = torch.nn.Linear(96, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss, in nats for each byte."""
        guesses = self.output(self.recurrent(self.embedding(text[:, :-1]))[0])
        return torch.nn.functional.cross_entropy(guesses.flatten(0, 1), text[:, 1:].flatten())


def train(client: sheenfs.Client, checkpoint: str, steps: int, device: str) -> Model:
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    dataset = Records(client, CORPUS, RECORD)
    batches = Batches(dataset, 32, seed=0, drop_last=True)

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "batches": batches, "step": step}

    saved, step = state(0), 0
    saving: Any = None
    if client.exists(checkpoint):
        load(saved, storage_reader=CheckpointReader(client, checkpoint))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        print(f"resuming at step {(step := saved['step'])}", flush=True)

    feed = Feed(dataset, batches, device=device)
    while step < steps:
        for batch in feed:
            loss = model(batch.data.view(len(batch), RECORD).long())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % SAVE_EVERY == 0:
                if saving:
                    saving.result()
                saving = async_save(state(step), storage_writer=CheckpointWriter(client, checkpoint))
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if step == steps:
                break
    if saving:
        saving.result()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", help="a mount point or a client.toml")
    parser.add_argument("--checkpoint", default="/example/checkpoint")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")

    client = sheenfs.connect(args.cluster)
    if not client.exists(CORPUS):
        make_corpus(client)
    model = train(client, args.checkpoint, args.steps, args.device)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
