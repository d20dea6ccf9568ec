"""Loads one rank's part of a model without its peers, and records what it opens and reads."""

import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch

from tritium.engine.config.resolve import open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.worker.models import build_models
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.loading.tensor_file import TensorFile


@dataclass
class Reads:
    opened: list[str] = field(default_factory=list)  # the names of safetensors files
    ahead: list[int] = field(default_factory=list)  # the bytes of each read by another thread
    on_the_spot: list[int] = field(default_factory=list)  # the bytes of each read by the loading thread
    addresses: set[int] = field(default_factory=set)  # of the memory that was read into

    @property
    def nbytes(self):
        return sum(self.ahead) + sum(self.on_the_spot)


@contextmanager
def recorded_reads():
    reads = Reads()
    caller = threading.get_ident()
    real_open = os.open
    real_read = TensorFile.read_into

    def open_file(path, *arguments, **keywords):
        if str(path).endswith(".safetensors"):
            reads.opened.append(Path(path).name)
        return real_open(path, *arguments, **keywords)

    def read_into(file, piece, target):
        counts = reads.on_the_spot if threading.get_ident() == caller else reads.ahead
        counts.append(target.nbytes)
        reads.addresses.add(target.ctypes.data)
        real_read(file, piece, target)

    with patch.object(os, "open", open_file), patch.object(TensorFile, "read_into", read_into):
        yield reads


@torch.inference_mode()
def load_rank(path, rank=0, size=1, device="cpu", **arguments):
    """Return the model of one tensor-parallel rank, in float32, and its `Reads`."""
    options = parse_options({"model_path": str(path), "device": device, **arguments})
    group = Group(rank, size)
    kernels = Kernels(torch.device(device), torch.float32, "torch").with_settings(ranks=Ranks(group, group))
    with recorded_reads() as reads:
        models = build_models(options, open_model(options), kernels, None)
    return models.target, reads
