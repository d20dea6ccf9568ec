"""Ends a reply's reasoning at a number of tokens, and lets its answer follow.

A reply that still reasons at its budget is aborted. A second generation goes on from the same tokens and the closing
tag, and finds nearly all of them in the prefix cache. The caller sees one reply.
"""

from collections.abc import AsyncIterator, Callable

from tritium.engine.frontend.call import Call
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.frontend.output_processor import MetaInfo, Output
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
        self.tokenizer = call.input_processor.tokenizer
        self.closing_ids = call.input_processor.prompt_tokenizer.tokenize(closing, adds_special=False)
        (self.request,) = call.requests
        self.call = RestartableCall(call, answer_grammar)

    def abandon(self) -> None:
        """Abort whichever generation is running."""
        self.call.abandon()

    async def enforce(self, outputs: AsyncIterator[Output]) -> AsyncIterator[Output]:
        """Pass the call's outputs on, and from the budget on those of the generation that replaces it."""
        earlier_ids: list[int] = []  # the output of the generations that were aborted at the budget
        earlier_text = ""
        first_meta: MetaInfo | None = None  # its counts hold, since the later generations' prompts contain output
        num_checked = 0
        has_answered = False
        while output := await anext(outputs, None):
            meta_info = output["meta_info"].copy()
            first_meta = first_meta or output["meta_info"]
            ids = earlier_ids + output["output_ids"]
            text = earlier_text + output["text"]
            reason = meta_info["finish_reason"]
            was_aborted = reason is not None and reason["type"] == "abort"

            # An output may hold several new tokens, and a last one ends the reply anyway.
            cut = max(self.num_tokens, num_checked + 1)
            last_cut = len(ids) - 1 if reason else len(ids)
            num_checked = len(ids)
            has_room = cut + len(self.closing_ids) < self.request.params.max_new_tokens
            if cut <= last_cut and has_room and not has_answered and not was_aborted:
                pieces = self._parse_with_probe(ids[:cut])
                if pieces and pieces[-1].kind == "reasoning" and pieces[-1].text.endswith(_PROBE):
                    ids = earlier_ids = ids[:cut] + self.closing_ids
                    text = earlier_text = self._decode(ids)
                    num_checked = len(ids)
                    meta_info["finish_reason"] = None
                    outputs = await self.call.restart(ids).async_outputs()
                else:
                    has_answered = any(
                        kind != "reasoning" and text.removesuffix(_PROBE).strip() for kind, text in pieces
                    )

            meta_info["prompt_tokens"] = first_meta["prompt_tokens"]
            meta_info["cached_tokens"] = first_meta["cached_tokens"]
            meta_info["completion_tokens"] = len(ids)
            yield Output(text=text, output_ids=ids, meta_info=meta_info, index=0)

    def _parse_with_probe(self, ids: list[int]) -> list[Piece]:
        """Parse the text of `ids` with `_PROBE` appended, which lands in the part of the reply that is still open."""
        parser = self.make_parser()
        assert parser
        return parser.feed(self._decode(ids) + _PROBE, ids, is_final=False)

    def _decode(self, ids: list[int]) -> str:
        """Return the text of the reply's tokens."""
        detokenizer = Detokenizer(self.tokenizer, self.request.prompt_ids, self.request.params.skip_special_tokens)
        return detokenizer.finish(ids)
