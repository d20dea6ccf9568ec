"""Resolves options to the things that they name: a checkpoint, the model class that runs it, and a device."""

import re

import torch

from tritium.engine.config.features import check_features, check_losses, model_features
from tritium.engine.config.options import Options
from tritium.errors import InputError, located
from tritium.logs import set_log_level
from tritium.models.choice import ModelChoice, choose_model
from tritium.models.loading.checkpoint import Checkpoint
from tritium.plugins import load_plugins


def open_checkpoint(options: Options) -> Checkpoint:
    """Set the log level, import the plugins and open the checkpoint. Every process of an engine begins so."""
    set_log_level(options.log_level)
    load_plugins(options.plugins)
    checkpoint = Checkpoint(options.model_path, options.revision, options.overrides(), options.trust_remote_code)
    if options.tokenizer_path not in (None, options.model_path) and not options.skip_tokenizer_init:
        with located("tokenizer_path"):
            checkpoint.use_tokenizer_of(options.tokenizer_path)
    if options.quantization:
        checkpoint.quantise(options.quantization.lower())
    return checkpoint


def open_model(options: Options, checkpoint: Checkpoint | None = None) -> ModelChoice:
    """Choose the model class and task for a checkpoint, and refuse options that this model cannot follow."""
    choice = choose_model(checkpoint or open_checkpoint(options), options.model_impl, options.is_embedding)
    check_features(options, model_features(choice))
    check_losses(options, choice)
    return choice


def choose_device(name: str) -> torch.device:
    """Return the device that the option `device` names."""
    if name == "cpu":
        return torch.device("cpu")
    num_gpus = torch.cuda.device_count()
    if name == "auto" and not torch.cuda.is_available():
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d{1,3})?", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        raise InputError(f"device={name!r}, but torch finds {num_gpus} CUDA devices")
    return torch.device("cuda", index)
