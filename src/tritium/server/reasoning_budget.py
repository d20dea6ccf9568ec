"""Ends a reply's reasoning at a number of tokens, and lets its answer follow.

A reply that still reasons at its budget is aborted. A second generation goes on from the same tokens and the closing
tag, and finds nearly all of them in the prefix cache. The caller sees one reply.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import numpy as np

from tritium.batch.request import Request
from tritium.engine.core.job import Job
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import Output
from tritium.server.chat_format import ChatFormat
from tritium.server.service import Service

_PROBE = "\N{HORIZONTAL ELLIPSIS}"  # no marker begins with it


class ReasoningBudget:
    """The budget of a call that has one job, and has not been submitted yet."""

    def __init__(
        self,
        service: Service,
        chat_format: ChatFormat,
        call: Call,
        num_tokens: int,
        opening: str,
        closing: str,
        answer_grammar: tuple[str, str] | None,
    ) -> None:
        self.input_processor = service.input_processor
        self.chat_format = chat_format
        self.call = call
        self.num_tokens = num_tokens
        self.opening = opening
        self.closing_ids = self.input_processor.prompt_tokenizer.tokenize(closing, adds_special=False)
        self.answer_guide = self.input_processor.grammars.guide(*answer_grammar) if answer_grammar else None
        self.job = call.jobs[0]
        self.job.stream = self.job.request.watched = True  # each token is looked at, even if the client waits
        self.unstarted = _copy(self.job.request)

    def abandon(self) -> None:
        self.call.abandon()

    async def enforce(self, outputs: AsyncIterator[Output]) -> AsyncIterator[Output]:
        """Pass the call's outputs on, and from the budget on those of the generation that replaces it."""
        earlier_ids: list[int] = []  # what the generations that were cut have written
        earlier_text = ""
        counts: dict[str, int] = {}  # the first generation's, since the others' prompts hold output
        num_checked = 0
        has_answered = False
        while output := await anext(outputs, None):
            meta_info = output["meta_info"]
            counts = counts or {name: meta_info[name] for name in ("prompt_tokens", "cached_tokens")}
            ids = earlier_ids + output["output_ids"]
            text = earlier_text + output["text"]
            reason = meta_info["finish_reason"]
            was_aborted = reason is not None and reason["type"] == "abort"

            # An output may hold several new tokens, and a last one ends the reply anyway.
            cut = max(self.num_tokens, num_checked + 1)
            num_checked = len(ids)
            has_room = cut + len(self.closing_ids) < self.job.params.max_new_tokens
            if cut <= len(ids) - bool(reason) and has_room and not has_answered and not was_aborted:
                parse = self.chat_format.parser(self.opening, {}, None)
                assert parse
                reply = parse(self._decode(ids[:cut]) + _PROBE, False)
                if reply.reasoning.endswith(_PROBE):
                    ids = earlier_ids = ids[:cut] + self.closing_ids
                    text = earlier_text = self._decode(ids)
                    num_checked = len(ids)
                    reason = None
                    outputs = await self._continue_after(ids)
                else:
                    has_answered = bool(reply.content.removesuffix(_PROBE).strip() or reply.calls)

            totals: Any = meta_info | counts | {"completion_tokens": len(ids), "finish_reason": reason}
            yield Output(text=text, output_ids=ids, meta_info=totals, index=0)

    def _decode(self, ids: list[int]) -> str:
        return Detokenizer(self.input_processor.tokenizer, self.job.prompt, self.job.params.skip_special_tokens).finish(
            ids
        )

    async def _continue_after(self, ids: list[int]) -> AsyncIterator[Output]:
        """Replace the running generation by one whose prompt ends with these tokens of the reply."""
        params = replace(
            self.job.params,
            max_new_tokens=self.job.params.max_new_tokens - len(ids),
            min_new_tokens=max(self.job.params.min_new_tokens - len(ids), 0),
        )
        tokens = np.concatenate([self.job.prompt, np.array(ids, np.int32)])
        request = _copy(self.unstarted, tokens=tokens, params=params, guide=self.answer_guide)
        job = Job(request, self.job.names, self.input_processor.tokenizer, stream=True)
        self.call.abandon()
        self.call = Call(self.call.owner, self.call.loop, self.input_processor, [job])
        return await self.call.async_outputs()


def _copy(request: Request, **changes: Any) -> Request:
    """Return a copy of a request that has not started, which shares nothing that running changes."""
    return replace(request, media=[replace(item) for item in request.media], page_keys=[], **changes)
