"""Datasets, checkpoints and weights for PyTorch. It needs the extra `sheenfs[torch]`."""

from ._batches import Batches
from ._checkpoint import CheckpointReader, CheckpointWriter
from ._datasets import Files, Records, Sample
from ._feed import Batch, Feed
from ._safetensors import load_safetensors

__all__ = [
    "Batch",
    "Batches",
    "CheckpointReader",
    "CheckpointWriter",
    "Feed",
    "Files",
    "Records",
    "Sample",
    "load_safetensors",
]
