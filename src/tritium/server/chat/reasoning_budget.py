"""Ends a reply's reasoning at a number of tokens, and lets its answer follow.

A reply that still reasons at its budget is aborted. A second generation goes on from the same tokens and the closing
tag, and finds nearly all of them in the prefix cache. The caller sees one reply.
"""

from collections.abc import AsyncIterator, Callable
from typing import Any

from tritium.engine.frontend.call import Call
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import OutputProcessor, Progress
from tritium.engine.frontend.restartable_call import RestartableCall
from tritium.server.chat.formats.parser import Parser, Piece

# This character is appended to a text to see whether the next token would be reasoning or content.
# No tag of a chat format begins with it.
_PROBE = "\N{HORIZONTAL ELLIPSIS}"


class ReasoningBudget:
    """The budget of a call that has one request, and has not been submitted yet.

    `closing` is the text that ends reasoning, and `answer_grammar` constrains the rest.
    """

    def __init__(
        self,
        make_parser: Callable[[], Parser | None],
        call: Call,
        num_tokens: int,
        closing: str,
        answer_grammar: tuple[str, str] | None,
    ) -> None:
        self.make_parser = make_parser
        self.num_tokens = num_tokens
        self.has_answered = False
        self.tokenizer = call.input_processor.tokenizer
        self.closing_ids = call.input_processor.prompt_tokenizer.tokenize(closing, adds_special=False)
        (self.request,) = call.requests
        # The one reply that the caller sees. It has the first job's counts, since later prompts contain output.
        self.reply = OutputProcessor(call.jobs[0], 0, self.tokenizer, call.input_processor.token_text)
        self.call = RestartableCall(call, answer_grammar)

    def abandon(self) -> None:
        """Abort whichever generation is running."""
        self.call.abandon()

    async def enforce(self, news: AsyncIterator[Progress]) -> AsyncIterator[Progress]:
        """Pass the call's progress on, and from the budget on that of the generation that replaces it."""
        reply = self.reply
        num_earlier = 0  # the tokens of the generations that were aborted at the budget
        earlier_text = ""
        while progress := await anext(news, None):
            new_ids = progress.output_ids[len(reply.output_ids) - num_earlier :]
            num_kept = self._find_cut(new_ids, progress.finish_reason)
            if num_kept is not None:
                reply.take_tokens(new_ids[:num_kept] + self.closing_ids)
                num_earlier = len(reply.output_ids)
                earlier_text = self._decode(reply.output_ids)
                news = await self.call.restart(reply.output_ids).async_progress()
            elif progress.finish_reason or not reply.output_ids:
                update = progress.latest_update
                cut_text = None if update.text is None else earlier_text + update.text
                reply.take(update._replace(token_ids=new_ids, text=cut_text))
            else:
                reply.take_tokens(new_ids)
            yield reply

    def _find_cut(self, new_ids: list[int], finish_reason: dict[str, Any] | None) -> int | None:
        """Return after how many of the reply's new tokens its reasoning must be closed, or None if it may go on."""
        num_old = len(self.reply.output_ids)
        if self.has_answered or num_old + len(new_ids) < self.num_tokens:
            return None
        num_kept = max(self.num_tokens - num_old, 1)
        most_kept = len(new_ids) - 1 if finish_reason else len(new_ids)  # a last token ends the reply anyway
        has_room = num_old + num_kept + len(self.closing_ids) < self.request.params.max_new_tokens
        was_aborted = finish_reason is not None and finish_reason["type"] == "abort"
        if num_kept > most_kept or not has_room or was_aborted:
            return None

        pieces = self._parse_with_probe(self.reply.output_ids + new_ids[:num_kept])
        if pieces and pieces[-1].kind == "reasoning" and pieces[-1].text.endswith(_PROBE):
            return num_kept
        self.has_answered = any(kind != "reasoning" and text.removesuffix(_PROBE).strip() for kind, text in pieces)
        return None

    def _parse_with_probe(self, ids: list[int]) -> list[Piece]:
        """Parse the text of `ids` with `_PROBE` appended, which lands in the part of the reply that is still open."""
        parser = self.make_parser()
        assert parser
        return parser.feed(self._decode(ids) + _PROBE, ids, is_final=False)

    def _decode(self, ids: list[int]) -> str:
        """Return the text of the reply's tokens."""
        detokenizer = Detokenizer(self.tokenizer, self.request.prompt_ids, self.request.params.skip_special_tokens)
        return detokenizer.finish(ids)
