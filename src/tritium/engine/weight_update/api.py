"""The methods of `tritium.Engine` that change its weights or lend its memory."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from os import PathLike, fspath
from reprlib import repr as brief
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tritium import values
from tritium.engine.core.thread import CoreThread
from tritium.engine.weight_update.updater import TAGS, Updater
from tritium.errors import EngineError, InputError, drop_frames, unknown_name

_DTYPES = "float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"
_GROUP = "weight_update_group"
_TICK_SECONDS = 0.25

Made = TypeVar("Made")
Outcome = tuple[bool, str]  # as SGLang gives it. A failure is raised, so the first is always true


class WeightUpdates:
    """An update is all or nothing. Requests that are open when it is ready finish on the old weights, unless
    `abort_all_requests`; later ones wait, and get the new. `flush_cache` changes nothing: old pages always go."""

    def __init__(self, loop: CoreThread) -> None:
        self._loop = loop

    def update_weights_from_disk(
        self, model_path: str | PathLike[str], load_format: str | None = None, *, abort_all_requests: bool = False
    ) -> Outcome:
        """Take all weights from a folder or a model on the hub, whose config must be the running model's."""
        path = values.text("model_path", fspath(model_path) if isinstance(model_path, PathLike) else model_path)
        aborts = _aborts(abort_all_requests, load_format, True)
        self._in_turn(lambda updater: updater.from_disk(self._loop, path, aborts))
        return True, f"the weights are now those of {path}"

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
    ) -> Outcome:
        """Replace some weights or all. Each is whole, under its name in a checkpoint or in transformers' model."""
        aborts, tensors = _aborts(abort_all_requests, load_format, flush_cache), _tensors(named_tensors)
        for device in {each.device for each in tensors.values() if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # other streams will read them
        self._in_turn(lambda updater: updater.from_tensors(self._loop, tensors, aborts))
        return True, f"{len(tensors)} tensors were updated"

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = _GROUP,
        backend: str | None = None,
    ) -> Outcome:
        """Join a trainer's group, in place of any of that name. The engine's ranks are those from `rank_offset` on.

        `backend` is nccl or gloo; by default nccl on a GPU.
        """
        address = values.text("master_address", master_address), values.integer("master_port", master_port, 1, 65535)
        place = values.integer("rank_offset", rank_offset, 1), values.integer("world_size", world_size, 2, 1 << 20)
        name = values.text("group_name", group_name)
        if backend not in (None, "nccl", "gloo"):
            raise unknown_name("backend", backend, ("nccl", "gloo"))
        self._in_turn(lambda updater: updater.join(*address, *place, name, backend))
        return True, f"the engine has joined group {name!r}"

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = _GROUP,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
    ) -> Outcome:
        """As `update_weights_from_tensor`, for tensors that the group's rank 0 broadcasts in this order."""
        group = values.text("group_name", group_name)

        def update(updater: Updater) -> None:
            with updater.leaving_on_failure(group):
                aborts, declared = (
                    _aborts(abort_all_requests, load_format, flush_cache),
                    _declared(names, dtypes, shapes),
                )
            updater.from_group(self._loop, group, declared, aborts)

        self._in_turn(update)
        return True, f"{len(names)} tensors were updated"

    def release_memory_occupation(self, tags: Sequence[str] | None = None, *, abort_all_requests: bool = False) -> None:
        """Once the open requests have ended, free the graphs and what `tags` names: by default weights and kv_cache.

        Requests are refused until all of it has been resumed.
        """
        own, aborts = _tags(tags), values.flag("abort_all_requests", abort_all_requests)
        self._in_turn(lambda updater: updater.release(self._loop, own, aborts))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory back. The weights are as they were, and the device's cache is empty."""
        own = _tags(tags)
        self._in_turn(lambda updater: updater.resume(self._loop, own))

    def _in_turn(self, work: Callable[[Updater], object]) -> None:
        """An interrupt ends only the wait, never an update halfway."""

        def locked() -> None:
            updater = self._loop.call(lambda core: core.updater).result()
            with updater.lock:
                work(updater)

        done = in_thread(locked)
        while not wait([done], _TICK_SECONDS).done:
            if self._loop.stopped:
                raise EngineError(self._loop.stopped)
        if done.exception() and self._loop.stopped:
            raise EngineError(self._loop.stopped)
        done.result()


def in_thread(work: Callable[[], Made]) -> Future[Made]:
    """The thread ends with its work, and takes its team of CPU threads along, which would slow the loop's."""
    future: Future[Made] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(drop_frames(error))

    threading.Thread(target=run, name="tritium-update", daemon=True).start()
    return future


def _aborts(abort_all_requests: Any, load_format: Any, flush_cache: Any) -> bool:
    if load_format not in (None, "auto", "safetensors"):
        raise InputError(f"load_format={brief(load_format)} is not supported in a weight update; leave it out")
    values.flag("flush_cache", flush_cache)
    return values.flag("abort_all_requests", abort_all_requests)


def _names(field: str, given: Iterable[Any]) -> list[str]:
    names: dict[str, None] = {}
    for name in given:
        if values.text(f"a name in {field}", name) in names:
            raise InputError(f"{field} has {name} twice")
        names[name] = None
    if not names:
        raise InputError(f"{field} is empty")
    return list(names)


def _tensors(given: Any) -> dict[str, Tensor]:
    pairs = list(given.items() if isinstance(given, Mapping) else given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in pairs):
        raise InputError("named_tensors must be pairs of a name and a tensor, or a dict")
    for name, (_, tensor) in zip(_names("named_tensors", (name for name, _ in pairs)), pairs, strict=True):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise InputError(f"{name} must be a whole, dense tensor with values, got a {type(tensor).__name__}")
        _dtype(f"the dtype of {name}", tensor.dtype)
    return {name: tensor.detach() for name, tensor in pairs}


def _dtype(field: str, given: Any) -> str:
    if (name := str(given).removeprefix("torch.")) not in _DTYPES:
        raise InputError(f"{field} must be one of {', '.join(_DTYPES)}, got {brief(given)}")
    return name


def _listed(field: str, given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        raise InputError(f"{field} must be a list, got {brief(given)}")
    return given


def _declared(names: Any, dtypes: Any, shapes: Any) -> dict[str, Any]:
    if not len(_listed("names", names)) == len(_listed("dtypes", dtypes)) == len(_listed("shapes", shapes)):
        raise InputError(f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes")
    return {
        "names": _names("names", names),
        "dtypes": [_dtype(f"dtypes[{i}]", each) for i, each in enumerate(dtypes)],
        "shapes": [
            [values.integer(f"a size in shapes[{i}]", size, 0, 1 << 40) for size in _listed(f"shapes[{i}]", each)]
            for i, each in enumerate(shapes)
        ],
    }


def _tags(given: Any) -> list[str]:
    for tag in _listed("tags", () if given is None else given):
        if tag not in TAGS:
            raise unknown_name("tag", tag, TAGS)
    return [each for each in TAGS if not given or each in given]
