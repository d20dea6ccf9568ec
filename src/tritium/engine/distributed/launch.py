"""Starts the ranks of a distributed engine: as their driver on the first machine, and as a follower on any other.

A *site* is one process that the user starts: a machine of `nnodes`, or a process of torchrun.
"""

import json
import os
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta

import torch

from tritium.engine.config.layout import Layout, parse_address
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device, open_model
from tritium.engine.distributed.commands import Ready
from tritium.engine.distributed.driver.meta_model import meta_models
from tritium.engine.distributed.driver.replicas import RankWorkers
from tritium.engine.distributed.driver.worker_pool import WorkerPool
from tritium.engine.distributed.handshake import NodeConfig
from tritium.engine.distributed.machine_facts import machine_facts
from tritium.engine.distributed.rank.node import Node
from tritium.engine.distributed.rank.worker import code_in_use, device_of
from tritium.engine.kv_transfer.settings import check_storage
from tritium.engine.worker.dtypes import choose_dtype
from tritium.engine.worker.models import Models
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice

_DEFAULT_WATCHDOG_SECONDS = {"cuda": 30, "cpu": 300}
_TORCHRUN_KEY = "tritium"  # under which torchrun's store has the driver's address and secret
_INTERRUPTED = "machine 0 was interrupted"


def start_ranks(options: Options, choice: ModelChoice, record: bool, abandoned: Future[None] | None) -> RankWorkers:
    """Start this machine's ranks, and wait until those of all machines have loaded the model.

    `record` is passed to each rank's `start_runner`. Completing `abandoned` ends the ranks, and so the wait.
    """
    layout = Layout.of(options)
    models, kernels = _build_meta_models(options, choice)
    device_type = kernels.runs_on.type
    facts = machine_facts(options, choice, device_type)
    watchdog_seconds = options.watchdog_timeout or _DEFAULT_WATCHDOG_SECONDS[device_type]
    pool = WorkerPool(layout, watchdog_seconds, options.dist_timeout)
    try:
        with _listen(options) as listener:
            address = listener.getsockname()[:2]
            secret = "" if options.nnodes > 1 else secrets.token_hex()  # other machines have no way to learn it
            if layout.site.by_torchrun:
                store = _torchrun_store(options)  # kept until all have joined, since this process may be serving it
                store.set(_TORCHRUN_KEY, json.dumps([address, secret]))
            config = NodeConfig(options, device_type == "cuda", address, secret, facts, record)
            node = Node(config)
            pool.node = node
            if abandoned:
                abandoned.add_done_callback(lambda _: pool.close(EngineError(_INTERRUPTED)))
            ready = pool.assemble(listener, node, config)
        _check_same_code(choice, ready)
        return RankWorkers(options, pool, models, kernels, ready)
    except BaseException as error:
        pool.close(error if isinstance(error, Exception) else EngineError(_INTERRUPTED))
        raise


def serve_if_secondary_node(options: Options, choice: ModelChoice | None = None) -> None:
    """On the first machine, return at once. On any other, run its ranks until the driver shuts down, and then exit."""
    site = Layout.of(options).site
    if site.number == 0:
        return
    choice = choice or open_model(options)
    _, kernels = _build_meta_models(options, choice)
    device_type = kernels.runs_on.type
    if site.by_torchrun:
        address, secret = json.loads(_torchrun_store(options).get(_TORCHRUN_KEY))
    else:
        address = parse_address(options.dist_init_addr or "")
        secret = ""
    facts = machine_facts(options, choice, device_type)
    node = Node(NodeConfig(options, device_type == "cuda", address, secret, facts))
    try:
        node.wait().raise_error()
    finally:
        node.end()
    raise SystemExit(0)


def _build_meta_models(options: Options, choice: ModelChoice) -> tuple[Models, Kernels]:
    """Return the models on the meta device, so that bad options fail before any rank starts. No device is opened."""
    device = choose_device(options.device)
    if device.type == "cuda":
        _check_enough_gpus(options)
    if options.enable_hierarchical_cache or options.disaggregation_mode:
        check_storage(options)
    kernels = Kernels(torch.device("cpu"), choose_dtype(options, choice, device).dtype, "torch")
    kernels.device = torch.device("meta")
    kernels.runs_on = device
    return meta_models(options, choice, kernels), kernels


def _check_enough_gpus(options: Options) -> None:
    layout = Layout.of(options)
    last_gpu = int(device_of(options, layout.own_ranks[-1]).removeprefix("cuda:"))
    if last_gpu >= torch.cuda.device_count():
        raise InputError(
            f"this machine's {layout.ranks_on_a_machine} ranks need a GPU each, up to cuda:{last_gpu}, "
            f"but torch finds {torch.cuda.device_count()}"
        )


def _check_same_code(choice: ModelChoice, ready: Sequence[Ready]) -> None:
    """Raise if a rank lacks a model class or a kernel that the user's script registered in this process alone."""
    driver_code = set(code_in_use(choice))
    for rank, report in enumerate(ready):
        lacking = sorted(driver_code - set(report.code_in_use))
        if lacking:
            raise InputError(f"rank {rank} lacks {lacking[0]}: put it in a file or module, and name that in plugins")


def _listen(options: Options) -> socket.socket:
    """Return the socket on which ranks and other machines reach the driver. For one machine it is on loopback."""
    host, port = parse_address(options.dist_init_addr or "127.0.0.1:0")
    site = Layout.of(options).site
    if site.by_torchrun and site.num_on_machine < site.total:  # torchrun has started processes on other machines too
        host = os.environ["MASTER_ADDR"]
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise InputError(f"dist_init_addr: cannot listen on {host}, port {port}: {error}") from None


def _torchrun_store(options: Options) -> "torch.distributed.Store":
    """Return the store that torchrun's processes share, with keys of its own for each restart."""
    rendezvous = torch.distributed.rendezvous("env://", timeout=timedelta(seconds=options.dist_timeout))
    store, _, _ = next(rendezvous)
    return torch.distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
