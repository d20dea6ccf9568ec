"""`tritium.Engine`."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Self

from tritium import values
from tritium.engine.config.resolve import open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.core.thread import CoreThread
from tritium.engine.distributed.launch import follow, start_core
from tritium.engine.frontend import scoring
from tritium.engine.frontend.arguments import Arguments, EncodeArguments, split_call
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Output
from tritium.engine.weight_update.api import LiveWeights
from tritium.errors import InputError, located

_FLUSH_SECONDS = 30
Params = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class Engine(LiveWeights):
    """A model, ready to generate. Any thread may call it, and a process may hold several.

    The options are those of docs/options.md, such as `Engine(model_path="...", page_size=16)`.
    """

    def __init__(self, model_path: Any = None, **options: Any) -> None:
        parsed = parse_options({"model_path": model_path, **options})
        choice = open_model(parsed)
        follow(parsed, choice)
        abandoned = Future[None]()
        try:
            self._loop = CoreThread(partial(start_core, parsed, choice, abandoned=abandoned))
        except BaseException:
            abandoned.set_result(None)
            raise
        self._stop = weakref.finalize(self, self._loop.stop)
        try:
            self.input_processor = self._loop.call(lambda core: InputProcessor(parsed, choice, core)).result()
        except BaseException:
            self._stop()
            raise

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
        bootstrap_host: str | Sequence[str] | None = None,
        bootstrap_port: int | Sequence[int | None] | None = None,
        bootstrap_room: int | Sequence[int] | None = None,
        stream: bool = False,
        **more: Any,
    ) -> Any:
        """Continue a prompt, or each of a list; every other argument may then be a list too.

        One prompt gives one result. A list, or `n` above 1, gives a flat list in input order. With `stream`, it gives
        an iterator of growing results, whose `index` says which they are; closing it aborts what has not finished.
        """
        call, as_list = self._call_for(
            stream, prompt=prompt, sampling_params=sampling_params, input_ids=input_ids, input_embeds=input_embeds,
            return_logprob=return_logprob, logprob_start_len=logprob_start_len, top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob, return_hidden_states=return_hidden_states, cache_salt=cache_salt,
            return_routed_experts=return_routed_experts, rid=rid, image_data=image_data, video_data=video_data,
            audio_data=audio_data, bootstrap_host=bootstrap_host, bootstrap_port=bootstrap_port,
            bootstrap_room=bootstrap_room, return_indexer_topk=return_indexer_topk, lora_path=lora_path, **more,
        )  # fmt: skip
        outputs = call.outputs()
        return outputs if stream else _ordered(outputs, as_list)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Params = None,
        *,
        stream: bool = False,
        **arguments: Any,
    ) -> Any:
        """`generate` for asyncio, with the same arguments. With `stream`, awaiting it gives an async iterator."""
        given = {"prompt": prompt, "sampling_params": sampling_params, **arguments}
        prepare, is_slow = (
            partial(self._call_for, stream, **given),
            map(self.input_processor.is_slow, split_call(given, Arguments)[0]),
        )
        call, as_list = await asyncio.to_thread(prepare) if any(is_slow) else prepare()
        outputs = await call.async_outputs()
        return outputs if stream else _ordered([output async for output in outputs], as_list)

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
        """The `embedding` of a prompt, or of each of a list. For a classifier it is the labels' logits."""
        with_states = values.flag("return_pooled_hidden_states", return_pooled_hidden_states)
        if isinstance(prompt, list | tuple) and not prompt:
            return []
        call, as_list = self._call_for(
            False,
            EncodeArguments,
            prompt=prompt,
            input_ids=input_ids,
            text_pair=text_pair,
            token_type_ids=token_type_ids,
            lora_path=lora_path,
            **more,
        )
        encoded = [scoring.encoded(output, with_states) for output in _ordered(call.outputs(), True)]
        return encoded if as_list else encoded[0]

    def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """A cross-encoder's score for each document, in input order. Higher is more relevant."""
        return scoring.rerank(self, query, documents)

    def score(
        self,
        query: str | Sequence[int],
        items: Sequence[Any],
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """For each item, the probabilities that the label tokens follow query and item; or a classifier's logits."""
        return scoring.score(self, query, items, label_token_ids, apply_softmax, item_first)

    def load_lora_adapter(self, lora_name: str, lora_path: Any, pinned: bool = False) -> dict[str, Any]:
        """Read a PEFT folder, which requests can then name as their `lora_path`. Steps go on meanwhile."""
        if values.flag("pinned", pinned):
            raise InputError("pinned is not supported: an adapter keeps its slot until another needs it")
        self._loop.call(lambda core: None)  # which fails once the engine has stopped
        self.input_processor.adapters.load(lora_name, lora_path)
        return {"success": True, "loaded_adapters": self.input_processor.adapters.paths}

    def unload_lora_adapter(self, lora_name: str) -> dict[str, Any]:
        """Free an adapter's name at once, and its weights when the requests that have it end."""
        self.input_processor.adapters.unload(lora_name)
        return {"success": True, "loaded_adapters": self.input_processor.adapters.paths}

    def abort_request(self, rid: str) -> None:
        """End a request; its caller gets what it has so far. An id that is not running is ignored."""
        values.text("rid", rid)
        self._loop.call(lambda core: core.abort_named(rid)).result()

    def flush_cache(self) -> bool:
        """Forget cached prefixes and media. What running requests use stays, and the answer is then False.

        Storage keeps its pages, and first gets those that are on their way to it.
        """
        wait(self._loop.call(lambda core: core.last_writes()).result(), _FLUSH_SECONDS)
        if self.input_processor.reader.attachments:
            self.input_processor.reader.attachments.forget()
        return self._loop.call(lambda core: core.flush()).result()

    def stats(self) -> dict[str, Any]:
        """Counters since start, the state of the pool, and what dispatch chose."""
        return self._loop.call(lambda core: core.stats()).result()

    def step_records(self) -> list[dict[str, Any]]:
        """The size and device time of the latest steps that have finished, oldest first."""
        return [record._asdict() for record in self._loop.call(lambda core: list(core.records)).result()]

    def shutdown(self) -> None:
        """Abort open requests and free all memory. Calling it again does nothing."""
        self._stop()
        self.input_processor.adapters.loaded.clear()
        self.input_processor.grammars.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _call_for(self, stream: bool, kind: Any = Arguments, /, **given: Any) -> tuple[Call, bool]:
        shares, batched = split_call(given, kind)
        places = (f"prompt {i}" if batched else None for i in range(len(shares)))
        call = self._call(zip(places, shares, strict=True), values.flag("stream", stream))
        return call, batched or len(call.jobs) > 1

    def _call(self, prompts: Iterable[tuple[str | None, Arguments | EncodeArguments]], stream: bool) -> Call:
        """Check every prompt before any runs. Each comes with its place, for errors."""
        jobs = []
        for place, arguments in prompts:
            with located(place):
                jobs += self.input_processor.jobs(arguments, stream)
        ordinals = Counter[int]()
        for job in jobs:
            if room := job.room:
                job.room = room._replace(ordinal=ordinals[room.number])
                ordinals[room.number] += 1
        return Call(self, self._loop, self.input_processor, jobs)


def _ordered(outputs: Iterable[Output], as_list: bool) -> Any:
    ordered = sorted(outputs, key=lambda output: output["index"])
    return ordered if as_list else ordered[0]
