"""`tritium.Engine`: the public interface, for programs and for the server alike."""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self, cast

import torch

from tritium import values
from tritium.engine.builder import start_engine
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.core.engine_core import PAUSE_MODES
from tritium.engine.core.thread import CoreThread
from tritium.engine.core.token_trace import TokenTimes, TokenTrace
from tritium.engine.distributed.launch import serve_if_secondary_node
from tritium.engine.frontend.arguments import AnyArguments, Arguments, EncodeArguments, SplitCall, split_call
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.core_client import CoreClient
from tritium.engine.frontend.input_processor import InputProcessor, load_tokenizer
from tritium.engine.frontend.lora_registry import LoRARegistry
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.frontend.model_info import ModelInfo
from tritium.engine.frontend.output_processor import Output
from tritium.engine.frontend.scoring import Reranking, Scoring, encode_result
from tritium.engine.profiling import parse_profile_request
from tritium.engine.remote.client import Leases, RemoteAdapters, RemoteCore
from tritium.engine.remote.host import FrontendHost
from tritium.engine.weight_update.api import DEFAULT_GROUP, WeightUpdates
from tritium.engine.weight_update.updater import Updater
from tritium.errors import InputError, located, unknown_name
from tritium.messaging.peer import Peer
from tritium.models.choice import ModelChoice

Params = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Engine:
    """A loaded model, ready for requests. Any thread may call it, and a process may hold several.

    The keywords are those of docs/options.md, such as `Engine(model_path="...", page_size=16)`.
    """

    options: Options
    input_processor: InputProcessor  # the frontend's tokenizer, chat template, grammar compiler and adapters

    def __init__(self, model_path: Any = None, **options: Any) -> None:
        parsed = parse_options({"model_path": model_path, **options})
        choice = open_model(parsed)
        serve_if_secondary_node(parsed, choice)
        self._loop, updater = start_engine(parsed, choice)
        self._stop: Callable[[], object] = weakref.finalize(self, self._loop.stop)
        try:
            self.input_processor = self._loop.call(partial(InputProcessor.for_core, parsed, choice)).result()
        except BaseException:
            self._stop()
            raise
        self.options = parsed
        self._core = CoreClient(self._loop)
        self._weight_updates = WeightUpdates(self._loop, updater)

    # Frontends in other processes, as `tritium serve` has them

    def serve_frontend(self, peer: Peer) -> None:
        """Let the process at the other end of `peer`, which has not been started yet, use this engine's core."""
        peer.offer("weight_updates", self._weight_updates)
        self._frontend_host.add(peer)

    @cached_property
    def _frontend_host(self) -> FrontendHost:
        return FrontendHost(self._loop, self.input_processor)

    @classmethod
    def connect(cls, peer: Peer, options: Options, frontend_number: int, event_loop: asyncio.AbstractEventLoop) -> Self:
        """Start `peer`, and return an engine that is only a frontend, to the core that `serve_frontend` offers there.

        It loads its tokenizer, and then waits for that core. Outputs arrive only while `event_loop` runs.
        """
        core = RemoteCore(peer, event_loop)
        peer.start()
        choice = open_model(options)
        tokenizer = load_tokenizer(options, choice)
        model = core.core_side.model_facts()
        leases = Leases(core.core_side)
        adapters = RemoteAdapters(core.core_side, leases, model.has_lora_slots)

        engine = cls.__new__(cls)
        engine.options = options
        engine.input_processor = InputProcessor(
            options, choice, tokenizer, model, adapters, leases.grammar, frontend_number, core.core_side.prepare_prompt
        )
        engine._core = cast(CoreClient, core)
        engine._weight_updates = peer.proxy("weight_updates", WeightUpdates)
        engine._stop = peer.close
        core.on_forget_media = engine.input_processor.reader.forget_media
        return engine

    @classmethod
    def over_core(cls, thread: CoreThread, options: Options, choice: ModelChoice, model: ModelFacts) -> Self:
        """Return an engine around a core that a benchmark has built without weights."""

        def refuse_update(command: object) -> list[Any]:
            raise InputError("this engine has no weights")

        engine = cls.__new__(cls)
        engine.options = options
        adapters = LoRARegistry(options, choice, slots=None)
        engine.input_processor = InputProcessor(options, choice, load_tokenizer(options, choice), model, adapters)
        engine._loop = thread
        engine._core = CoreClient(thread)
        engine._weight_updates = WeightUpdates(thread, Updater(refuse_update, 1, on_gpu=False, is_fallback=False))
        engine._stop = weakref.finalize(engine, thread.stop)
        return engine

    # Generation

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params = None,
        *,
        input_ids: Any = None,
        input_embeds: Any = None,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        lora_path: str | Sequence[str | None] | None = None,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] = -1,
        top_logprobs_num: int | Sequence[int] = 0,
        token_ids_logprob: Any = None,
        return_hidden_states: bool | Sequence[bool] = False,
        return_routed_experts: bool | Sequence[bool] = False,
        return_indexer_topk: bool | Sequence[bool] = False,
        cache_salt: str | Sequence[str | None] | None = None,
        rid: str | Sequence[str] | None = None,
        priority: int | Sequence[int | None] | None = None,
        bootstrap_host: str | Sequence[str] | None = None,
        bootstrap_port: int | Sequence[int | None] | None = None,
        bootstrap_room: int | Sequence[int] | None = None,
        stream: bool = False,
        **more: Any,
    ) -> Any:
        """Continue a prompt, or each prompt of a list. With a list, every other argument may be a list too.

        One prompt gives one result. A list, or `n` above 1, gives a flat list in input order. With `stream`, it gives
        an iterator of growing results, whose `index` says which they are; closing it aborts what has not finished.
        """
        keywords = {
            "prompt": prompt,
            "sampling_params": sampling_params,
            "input_ids": input_ids,
            "input_embeds": input_embeds,
            "image_data": image_data,
            "video_data": video_data,
            "audio_data": audio_data,
            "lora_path": lora_path,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "token_ids_logprob": token_ids_logprob,
            "return_hidden_states": return_hidden_states,
            "return_routed_experts": return_routed_experts,
            "return_indexer_topk": return_indexer_topk,
            "cache_salt": cache_salt,
            "rid": rid,
            "priority": priority,
            "bootstrap_host": bootstrap_host,
            "bootstrap_port": bootstrap_port,
            "bootstrap_room": bootstrap_room,
            **more,
        }
        split = split_call(keywords, Arguments)
        outputs = self._prepare_split(split, stream).outputs()
        return outputs if stream else _results(outputs, split.is_batch)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params = None,
        *,
        stream: bool = False,
        **arguments: Any,
    ) -> Any:
        """Do what `generate` does, for asyncio. With `stream`, awaiting it gives an async iterator."""
        split = split_call({"prompt": prompt, "sampling_params": sampling_params, **arguments}, Arguments)
        if any(map(self.input_processor.is_slow, split.prompts)):
            call = await asyncio.to_thread(self._prepare_split, split, stream)
        else:
            call = self._prepare_split(split, stream)
        outputs = await call.async_outputs()
        if stream:
            return outputs
        return _results([output async for output in outputs], split.is_batch)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Any:
        """Answer a conversation, or each of a list, through the model's chat template. The rest is as `generate`."""
        return self.generate(
            None, sampling_params, messages=messages, chat_template_kwargs=chat_template_kwargs, **arguments
        )

    def prepare(
        self, prompts: Sequence[AnyArguments], *, stream: bool = False, labels: Sequence[str | None] | None = None
    ) -> Call:
        """Check and tokenize prompts, and return a call that runs them once its outputs are asked for.

        This is the first half of `generate` and `encode`. It may be slow, since it fetches media and compiles
        grammars. An error names its prompt by its entry in `labels`.
        """
        jobs = []
        for label, arguments in zip(labels or [None] * len(prompts), prompts, strict=True):
            with located(label):
                jobs += self.input_processor.jobs(arguments, stream)
        return Call(self, self._core, self.input_processor, jobs)

    def _prepare_split(self, split: SplitCall[Any], stream: bool) -> Call:
        labels = _prompt_labels(split.prompts) if split.is_batch else None
        return self.prepare(split.prompts, stream=values.flag("stream", stream), labels=labels)

    # Embeddings and scores

    def encode(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        input_ids: Any = None,
        text_pair: str | Sequence[str] | None = None,
        token_type_ids: Any = None,
        lora_path: str | Sequence[str | None] | None = None,
        return_pooled_hidden_states: bool = False,
        **more: Any,
    ) -> Any:
        """Return the `embedding` of a prompt, or of each of a list. For a classifier it is the labels' logits."""
        with_pooled_state = values.flag("return_pooled_hidden_states", return_pooled_hidden_states)
        if isinstance(prompt, list | tuple) and not prompt:
            return []
        keywords = {
            "prompt": prompt,
            "input_ids": input_ids,
            "text_pair": text_pair,
            "token_type_ids": token_type_ids,
            "lora_path": lora_path,
            **more,
        }
        split = split_call(keywords, EncodeArguments)
        outputs = self._prepare_split(split, stream=False).outputs()
        return _results([encode_result(output, with_pooled_state) for output in outputs], split.is_batch)

    def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Return a cross-encoder's score for each document, in input order. Higher is more relevant."""
        reranking = Reranking(self.model_info, query, documents)
        return reranking.scores(self._run_batch(reranking.requests))

    def score(
        self,
        query: str | Sequence[int],
        items: Sequence[Any],
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """Return for each item the probabilities that the labels follow query and item, or a classifier's logits."""
        scoring = Scoring(self.model_info, query, items, label_token_ids, apply_softmax, item_first)
        return scoring.scores(self._run_batch(scoring.requests))

    def _run_batch(self, prompts: Sequence[AnyArguments]) -> list[Output]:
        if not prompts:
            return []
        call = self.prepare(prompts, labels=_prompt_labels(prompts))
        return _results(call.outputs(), is_batch=True)

    # The model

    @property
    def model_info(self) -> ModelInfo:
        """The model's task, its modalities and its limits on a request's size."""
        return self.input_processor.model_info

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the engine has none."""
        return self.input_processor.tokenizer

    @property
    def weights_path(self) -> str:
        """The folder or hub name of the running weights: `model_path`, until an update from disk."""
        return self._weight_updates.weights_path() or self.options.model_path

    # LoRA adapters

    @property
    def lora_adapters(self) -> dict[str, str]:
        """The folder of each loaded adapter, by its name."""
        return self.input_processor.adapters.paths

    def load_lora_adapter(self, lora_name: str, lora_path: Any, pinned: bool = False) -> dict[str, Any]:
        """Read a PEFT folder, which requests can then name as their `lora_path`. Steps go on meanwhile."""
        if values.flag("pinned", pinned):
            raise InputError("pinned is not supported: an adapter keeps its slot until another needs it")
        self._core.ping()  # this raises once the engine has stopped
        self.input_processor.adapters.load(lora_name, lora_path)
        return {"success": True, "loaded_adapters": self.lora_adapters}

    def unload_lora_adapter(self, lora_name: str) -> dict[str, Any]:
        """Free an adapter's name at once, and its weights when the requests that use it have ended."""
        self.input_processor.adapters.unload(lora_name)
        return {"success": True, "loaded_adapters": self.lora_adapters}

    # Weight updates. An update is all or nothing. Requests that are open when it is ready finish on the old weights,
    # unless `abort_all_requests`; later ones wait, and get the new. Cached pages always go, whatever `flush_cache` is.

    def update_weights_from_disk(
        self,
        model_path: str | PathLike[str],
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Take all weights from a folder or a model on the hub, whose config must be the running model's."""
        return self._weight_updates.update_weights_from_disk(
            model_path, load_format, abort_all_requests=abort_all_requests, weight_version=weight_version
        )

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace some weights or all. Each tensor is unsharded, and named as in a checkpoint or in transformers."""
        return self._weight_updates.update_weights_from_tensor(
            named_tensors,
            load_format,
            flush_cache,
            abort_all_requests=abort_all_requests,
            weight_version=weight_version,
        )

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str | None = None,
    ) -> tuple[bool, str]:
        """Join a trainer's process group, in place of any of that name, as the ranks from `rank_offset` on.

        `backend` is nccl or gloo; by default nccl on a GPU.
        """
        return self._weight_updates.init_weights_update_group(
            master_address, master_port, rank_offset, world_size, group_name, backend
        )

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> tuple[bool, str]:
        """Leave a trainer's process group."""
        return self._weight_updates.destroy_weights_update_group(group_name)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace weights by the tensors that the group's rank 0 broadcasts, in this order."""
        return self._weight_updates.update_weights_from_distributed(
            names,
            dtypes,
            shapes,
            group_name,
            flush_cache,
            load_format,
            abort_all_requests=abort_all_requests,
            weight_version=weight_version,
        )

    def update_weight_version(self, new_version: str, *, abort_all_requests: bool = True) -> tuple[bool, str]:
        """Change only the label that results carry as `weight_version`."""
        version = values.text("new_version", new_version)
        self._core.set_weight_version(version, values.flag("abort_all_requests", abort_all_requests)).result()
        return True, f"the weight version is now {version}"

    def release_memory_occupation(self, tags: Sequence[str] | None = None, *, abort_all_requests: bool = False) -> None:
        """Once the open requests have ended, free the graphs and what `tags` names: by default weights and kv_cache.

        Requests are refused until all of it has been resumed.
        """
        self._weight_updates.release_memory_occupation(tags, abort_all_requests=abort_all_requests)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take the released memory back. The weights are as they were, and the device's cache is empty."""
        self._weight_updates.resume_memory_occupation(tags)

    # Pausing

    def pause_generation(self, mode: str = "abort") -> None:
        """Run no step until `continue_generation`. New requests wait meanwhile.

        Open requests end with their output so far (abort), wait without their KV pages (retract), or wait with them
        (in_place). One that waits through a weight update computes its pages again, with the new weights.
        """
        if values.text("mode", mode) not in PAUSE_MODES:
            raise unknown_name("mode", mode, PAUSE_MODES)
        self._core.pause(mode).result()

    def continue_generation(self) -> None:
        """End a pause. Without one it does nothing."""
        self._core.resume().result()

    # Open requests and caches

    def abort_request(self, rid: str) -> None:
        """End a request, whose caller gets the output so far. An id that is not running is ignored."""
        self._core.abort_by_id(values.text("rid", rid)).result()

    async def async_abort_request(self, rid: str) -> None:
        """Do what `abort_request` does, for asyncio."""
        await asyncio.wrap_future(self._core.abort_by_id(values.text("rid", rid)))

    async def async_abort_all(self) -> None:
        """End every open request. Each caller gets the output so far."""
        await asyncio.wrap_future(self._core.abort_all("aborted by abort_request"))

    def fail_open_requests(self, message: str) -> None:
        """Raise an `EngineError` with this message in the caller of every open request. Return without waiting."""
        self._core.fail_all(message)

    def flush_cache(self) -> bool:
        """Drop cached prefixes and media. Return False if running requests have kept some of them.

        Storage keeps its pages, and first gets those that are on their way to it.
        """
        self.input_processor.reader.forget_media()
        return self._core.flush()

    async def async_flush_cache(self) -> bool:
        """Do what `flush_cache` does, for asyncio."""
        return await asyncio.to_thread(self.flush_cache)

    def offload_cache(self) -> None:
        """Evict the unused prefixes from the device, and wait until the lower cache tiers, if any, have them."""
        self._core.evict_prefixes()

    # Health and statistics

    @property
    def stop_reason(self) -> str | None:
        """The reason why the engine has shut down or failed, or None while it runs."""
        return self._core.stop_reason

    def stats(self) -> dict[str, Any]:
        """Return the counters since start, the state of the KV pool, and the kernels that dispatch chose."""
        return self._core.stats().result()

    async def async_stats(self) -> dict[str, Any]:
        """Do what `stats` does, for asyncio."""
        return await asyncio.wrap_future(self._core.stats())

    def step_records(self) -> list[dict[str, Any]]:
        """Return the size and device time of the latest steps that have finished, oldest first."""
        return [record._asdict() for record in self._core.step_records().result()]

    @contextmanager
    def trace_tokens(self) -> Iterator[Callable[[], TokenTimes]]:
        """Record when tokens reach the host during a `with` block, and give a function that returns those times."""
        trace = TokenTrace()
        self._core.trace(trace).result()
        try:
            yield trace.token_times
        finally:
            if not self.stop_reason:
                self._core.trace(None).result()

    def start_profile(
        self,
        output_dir: str | PathLike[str] | None = None,
        *,
        start_step: int | None = None,
        num_steps: int | None = None,
        activities: Sequence[str] | None = None,
        with_stack: bool = False,
        record_shapes: bool = False,
        profile_prefix: str | None = None,
    ) -> None:
        """Record the steps on every device with torch.profiler, until `stop_profile` or for `num_steps`.

        It begins now, or once `stats()["steps"]` is `start_step`. docs/deployment.md describes the other arguments.
        """
        request = parse_profile_request(
            output_dir, start_step, num_steps, activities, with_stack, record_shapes, profile_prefix
        )
        self._core.start_profile(request).result()

    def stop_profile(self) -> list[str]:
        """End the profile, unless its `num_steps` have, and return the path of each rank's trace."""
        return self._core.stop_profile().result()

    # Shutting down

    def shutdown(self) -> None:
        """Abort open requests and free all memory. Calling it again does nothing."""
        self._stop()
        self.input_processor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _prompt_labels(prompts: Sequence[AnyArguments]) -> list[str | None]:
    return [f"prompt {index}" for index in range(len(prompts))]


def _results(outputs: Iterable[Any], is_batch: bool) -> Any:
    """Return the finished results in input order, or the only result of a call that had one prompt and one sample."""
    ordered = sorted(outputs, key=lambda output: output["index"])
    return ordered if is_batch or len(ordered) > 1 else ordered[0]
