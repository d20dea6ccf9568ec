"""Starts an engine's core: on this process's device, or as the front of many ranks."""

import json
import os
import secrets
import socket
from concurrent.futures import Future
from dataclasses import asdict
from datetime import timedelta
from hashlib import sha256
from typing import Any

import torch

import tritium
from tritium.engine.config.layout import Layout, parse_address
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device, open_model
from tritium.engine.distributed.driver.meta_model import meta_models
from tritium.engine.distributed.driver.replicas import RankWorkers
from tritium.engine.distributed.driver.worker_pool import WorkerPool
from tritium.engine.distributed.handshake import NodeConfig
from tritium.engine.distributed.rank.node import Node
from tritium.engine.distributed.rank.worker import code_in_use, device_of
from tritium.engine.kv_transfer.settings import check_storage
from tritium.engine.worker.models import Models
from tritium.engine.worker.startup import choose_dtype
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice

_STEP_SECONDS = {"cuda": 30, "cpu": 300}
# How much of each weight file the machines compare.
_BLOCKS_PER_FILE = 256
_BLOCK_BYTES = 4096
# What may differ between machines: their paths and addresses, and what only the first one uses.
_LOCAL_OPTIONS = {
    "model_path", "speculative_draft_model_path", "plugins", "tuning_dir", "device", "hicache_storage_url", "node_rank",
    "dist_init_addr", "dist_timeout", "watchdog_timeout", "chat_template", "skip_tokenizer_init", "allow_auto_truncate",
    "disaggregation_bootstrap_host", "disaggregation_bootstrap_port", "disaggregation_timeout",
}  # fmt: skip


def start_ranks(options: Options, choice: Choice, record: bool, abandoned: Future[None] | None) -> RankWorkers:
    layout = Layout.of(options)
    models, kernels = _meta_model(options, choice)
    facts, kind = _facts(options, choice, kernels), kernels.runs_on.type
    workers = WorkerPool(layout, options.watchdog_timeout or _STEP_SECONDS[kind], options.dist_timeout)
    try:
        with _listen(options) as listener:
            address, secret = listener.getsockname()[:2], "" if options.nnodes > 1 else secrets.token_hex()
            if store := layout.site.by_torchrun and _torchrun_store(options):  # which this process may be serving
                store.set("tritium", json.dumps([address, secret]))
            config = NodeConfig(options, kind == "cuda", address, secret, facts, record)
            node = Node(config)
            workers.node = node
            if abandoned:
                abandoned.add_done_callback(lambda _: workers.close(EngineError("machine 0 was interrupted")))
            ready = workers.assemble(listener, node, config)
        own = code_in_use(choice)
        for rank, theirs in enumerate(each.code_in_use for each in ready):
            if lacking := sorted({*own} - {*theirs}):
                raise InputError(
                    f"rank {rank} lacks {lacking[0]}: put it in a file or module, and name that in plugins"
                )
        return RankWorkers(options, workers, models, kernels, ready)
    except BaseException as error:
        workers.close(error if isinstance(error, Exception) else EngineError("machine 0 was interrupted"))
        raise


def follow(options: Options, choice: Choice | None = None) -> None:
    """Return at once on the first machine. Any other runs its ranks until that one shuts down, and then exits."""
    if not (site := Layout.of(options).site).number:
        return
    kernels = _meta_model(options, choice := choice or open_model(options))[1]
    if site.by_torchrun:
        address, secret = json.loads(_torchrun_store(options).get("tritium"))
    else:
        address, secret = parse_address(options.dist_init_addr or ""), ""
    node = Node(NodeConfig(options, kernels.runs_on.type == "cuda", address, secret, _facts(options, choice, kernels)))
    try:
        node.wait().raise_error()
    finally:
        node.end()
    raise SystemExit(0)


def _meta_model(options: Options, choice: Choice) -> tuple[Models, Kernels]:
    """This process opens no device."""
    device, layout = choose_device(options.device), Layout.of(options)
    if (
        device.type == "cuda"
        and (last := int(device_of(options, layout.own_ranks[-1])[5:])) >= torch.cuda.device_count()
    ):
        raise InputError(
            f"this machine's {layout.ranks_on_a_machine} ranks need a GPU each, up to cuda:{last}, "
            f"but torch finds {torch.cuda.device_count()}"
        )
    if options.enable_hierarchical_cache or options.disaggregation_mode:
        check_storage(options)
    kernels = Kernels(torch.device("cpu"), choose_dtype(options, choice.config, device), "torch")
    kernels.device, kernels.runs_on = torch.device("meta"), device
    return meta_models(options, choice, kernels), kernels


def _facts(options: Options, choice: Choice, kernels: Kernels) -> dict[str, Any]:
    """What all machines must agree on."""
    settings = {name: value for name, value in choice.checkpoint.settings.items() if name != "_name_or_path"}
    given = json.loads(json.dumps(asdict(options)))  # as they come from another machine
    return {
        "tritium": tritium.__version__,
        **{name: value for name, value in given.items() if name not in _LOCAL_OPTIONS},
        "device": kernels.runs_on.type,
        "config.json": sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16],
        "hicache_storage_url": "set" if options.hicache_storage_url else None,
        "weights": _sample_of_weights(options, choice),
    }


def _sample_of_weights(options: Options, choice: Choice) -> str | None:
    """Return a digest of evenly spaced blocks of each weight file. Reading all of a large model would take minutes."""
    if Layout.of(options).site.total == 1 or options.load_format == "dummy":
        return None
    digest = sha256()
    for path in choice.checkpoint.weight_files():
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _BLOCKS_PER_FILE, _BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return digest.hexdigest()[:16]


def _listen(options: Options) -> socket.socket:
    host, port = parse_address(options.dist_init_addr or "127.0.0.1:0")
    if (site := Layout.of(options).site).by_torchrun and site.num_on_machine < site.total:
        host = os.environ["MASTER_ADDR"]
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise InputError(f"dist_init_addr: cannot listen on {host}, port {port}: {error}") from None


def _torchrun_store(options: Options) -> Any:
    store = next(torch.distributed.rendezvous("env://", timeout=timedelta(seconds=options.dist_timeout)))[0]
    return torch.distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
