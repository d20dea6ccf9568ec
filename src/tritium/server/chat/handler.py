"""Runs a chat request: builds its prompt and its grammar, submits it, and parses what comes back."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from tritium.batch.params import GRAMMARS
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.call import Call
from tritium.errors import InputError
from tritium.server.chat.deltas import Delta, MoreText, ParserFactory, to_deltas
from tritium.server.chat.formats.chat_format import ChatFormat
from tritium.server.chat.formats.description import Stage
from tritium.server.chat.formats.parser import Parser, ReplySettings
from tritium.server.chat.formats.schemas import Schemas
from tritium.server.chat.messages import template_message, template_variables
from tritium.server.chat.reasoning_budget import ReasoningBudget
from tritium.server.chat.request import ChatRequest, Message, Tool
from tritium.server.service import Service

# This stands in for the call and the result with which a conversation ends.
_TOOL_ROUND: list[dict[str, Any]] = [
    {"role": "assistant", "tool_calls": [{"id": "123456789", "function": {"name": "tool", "arguments": {}}}]},
    {"role": "tool", "tool_call_id": "123456789", "content": "?"},
]


class ChatPrompt(NamedTuple):
    """A chat request as the engine takes it, and how to read its replies."""

    arguments: Arguments
    make_parser: ParserFactory


class StartedReply(NamedTuple):
    """A reply that the engine has accepted."""

    prompt_tokens: int
    deltas: AsyncIterator[Delta | MoreText]


class ChatHandler:
    """Serves the chat requests of all three chat APIs.

    `opening` is the last part of a prompt, with which the chat template opens the assistant's reply. It may begin the
    reasoning, as `<think>` does, or close it, and both the parser and a grammar must know which.
    """

    def __init__(self, service: Service) -> None:
        self.service = service
        self.input_processor = service.input_processor
        reader = self.input_processor.reader
        self.chat_format = ChatFormat(
            self.input_processor.tokenizer,
            self.input_processor.prompt_tokenizer.chat_template(reader.template) if reader.has_chat_template else None,
            self.input_processor.eos_ids,
            service.options.tool_call_parser,
            service.options.reasoning_parser,
        )

    async def start(self, request: ChatRequest, budget_tokens: int | None = None) -> StartedReply:
        """Submit a request. With `budget_tokens`, its reply reasons for at most that many tokens."""
        service = self.service
        service.reserve(1)
        pool = "grammar" if request.forces_tool_call or request.has_grammar or _has_strict_tools(request) else "quick"
        prompt = await service.run_in_pool(lambda: self._build_prompt(request), pool)
        call = await service.prepare([prompt.arguments], request.stream)
        prepared = call.requests[0]

        if (
            budget_tokens is None
            or budget_tokens >= prepared.params.max_new_tokens
            or not self.chat_format.reasoning_end()
        ):
            outputs = await service.submit(call)
        else:
            pool = "grammar" if prepared.params.grammar else "quick"
            budget = await service.run_in_pool(lambda: self._make_budget(request, call, budget_tokens), pool)
            service.on_exit(budget.abandon)
            outputs = await service.submit(call, budget.enforce)
        deltas = to_deltas(outputs, prompt.make_parser, request.max_tool_calls, request.stream)
        return StartedReply(prepared.prompt_tokens, deltas)

    async def count_tokens(self, request: ChatRequest) -> int:
        """Return the length of a request's prompt, even if that is too long to run."""
        service = self.service
        service.reserve(1)
        prompt = await service.run_in_pool(lambda: self._build_prompt(request))
        pool = service.pool_for([prompt.arguments])
        inputs = await service.run_in_pool(lambda: self.input_processor.reader.read(prompt.arguments), pool)
        return len(inputs.tokens)

    def _make_budget(self, request: ChatRequest, call: Call, budget_tokens: int) -> ReasoningBudget:
        """Return the budget of a prepared call, with the text that closes its reasoning and its answer's grammar."""
        if request.ebnf:
            raise InputError("thinking.budget_tokens cannot go with ebnf, which says itself where reasoning ends")
        opening = self._opening(request, template_variables(request))
        settings = ReplySettings(self._stage(request, opening), tools={})
        if call.requests[0].params.grammar:
            # The first grammar begins with the reasoning, which the rest of the reply must not repeat.
            closing = self.chat_format.reasoning_end()
            after_reasoning = self._build_prompt(request, Stage.AFTER_REASONING)
            answer_grammar = self.input_processor.params(after_reasoning.arguments.sampling_params).grammar
        else:
            may_call_tools = request.tools and request.tool_choice != "none"
            closing = self.chat_format.reasoning_end(then_answers=not may_call_tools)
            answer_grammar = None
        make_parser = partial(self.chat_format.parser, settings, opening)
        return ReasoningBudget(make_parser, call, budget_tokens, closing, answer_grammar)

    def _build_prompt(self, request: ChatRequest, stage: Stage | None = None) -> ChatPrompt:
        """Translate a request for the engine. A `stage` replaces the one at which the prompt leaves the reply."""
        chat_format = self.chat_format
        params = request.sampling_params(self.service.model_info.max_len)
        variables = template_variables(request)
        opening = self._opening(request, variables)
        stage = stage or self._stage(request, opening)

        schemas = {tool.function.name: tool.function.arguments_schema() for tool in request.tools}
        tools = [] if request.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in request.tools]
        messages = [template_message(message) for message in request.messages]
        if tools:
            variables["tools"] = tools

        reasoning = chat_format.form.reasoning
        has_call_grammar = request.forces_tool_call
        if request.forces_tool_call:
            params |= dict.fromkeys((*GRAMMARS, "stop"))
            params["ebnf"] = self._forced_call_grammar(request, schemas, stage)
        elif answer_grammar := self._grammar_after_reasoning(params, stage):
            params |= dict.fromkeys(GRAMMARS)
            params["ebnf"] = answer_grammar
        elif reasoning and params.get("ebnf") and reasoning.end.strip() not in params["ebnf"]:
            stage = Stage.BEFORE_REASONING  # the grammar leaves no room for reasoning
        elif _has_strict_tools(request) and not any(map(params.get, GRAMMARS)) and not chat_format.response_template:
            params["ebnf"] = self._strict_tools_grammar(request, schemas, stage)
            has_call_grammar = True

        settings = ReplySettings(
            stage,
            tools=schemas if tools else {},
            hidden_tokens=() if request.skip_special_tokens is False else chat_format.special_tokens,
            continues_content=request.continue_final_message and stage is Stage.AFTER_REASONING,
            has_call_grammar=has_call_grammar,
        )

        def make_parser() -> Parser | None:
            """Return a parser for one reply's reasoning and tool calls, or None if the reply is taken as it is."""
            if not (request.separate_reasoning or tools):
                return None
            # A grammar's literal text is never a control token, so a user's own grammar can only spell a marker.
            return chat_format.parser(settings, opening, reads_spelled=bool(request.ebnf or request.regex))

        if make_parser():
            params["skip_special_tokens"] = False  # a marker may be a special token, and the parser must see it
        arguments = Arguments(
            messages=messages,
            chat_template_kwargs=variables,
            sampling_params=params,
            return_logprob=request.logprobs,
            top_logprobs_num=request.top_logprobs,
            raw_logprobs=True,
            cache_salt=request.cache_salt,
            rid=request.rid,
            priority=request.priority,
            **request.bootstrap_arguments(),
            lora_path=self.service.adapter_for(request.model, request.lora_path),
        )
        return ChatPrompt(arguments, make_parser)

    def _forced_call_grammar(self, request: ChatRequest, schemas: Schemas, stage: Stage) -> str:
        """Return the Lark grammar of a reply that must call the tools that `tool_choice` allows."""
        choice = request.tool_choice
        names = [choice.function.name] if isinstance(choice, Tool) else list(schemas)
        if not names or names[0] not in schemas:
            raise InputError("tool_choice asks for a call, but `tools` has no such function")
        if self.chat_format.response_template:
            raise InputError("tool_choice cannot force a call in this model's format; use auto")
        allows_several = request.parallel_tool_calls and choice == "required"
        return self.chat_format.grammar(stage).forced_calls({name: schemas[name] for name in names}, allows_several)

    def _strict_tools_grammar(self, request: ChatRequest, schemas: Schemas, stage: Stage) -> str:
        """Return the Lark grammar of a reply that may say anything, and follows a strict tool's schema in its calls."""
        loose = {tool.function.name: {"type": "object"} for tool in request.tools if not tool.function.strict}
        return self.chat_format.grammar(stage).optional_calls({**schemas, **loose}, request.parallel_tool_calls)

    def _grammar_after_reasoning(self, params: dict[str, Any], stage: Stage) -> str | None:
        """Return a Lark grammar that lets the model reason before it follows the request's JSON schema or regex.

        It is None if the model does not reason, or if the request has neither.
        """
        if not (self.chat_format.form.reasoning or self.chat_format.form.content_headers):
            return None
        grammar = self.input_processor.params(params).grammar
        if not grammar:
            return None
        kind, source = grammar
        if kind == "ebnf":
            return None
        if kind == "regex":
            return self.chat_format.grammar(stage).answer(kind, source)
        lark = self.chat_format.grammar(stage).answer(kind, json.loads(source))
        self.input_processor.grammars.compiled(kind, source)  # so that a fault is told in the user's own terms
        return lark

    def _opening(self, request: ChatRequest, variables: dict[str, Any]) -> str:
        """Return a text that ends as the request's prompt does, without the cost of rendering all of its history.

        A template may open reasoning only after a user's turn, or obey a switch in the system's or the user's text.
        """
        if not (self.chat_format.form.reasoning or self.chat_format.response_template):
            return ""
        if request.continue_final_message or not request.messages:
            return ""
        system = [message for message in request.messages[:1] if message.role in ("system", "developer")]
        user = [message for message in request.messages if message.role == "user"][-1:]
        messages: list[dict[str, Any]] = [{"role": "system", "content": _text_of(message)} for message in system]
        messages.append({"role": "user", "content": "".join(map(_text_of, user)) or "?"})
        if request.messages[-1].role == "tool":
            messages += _TOOL_ROUND
        return self.input_processor.reader.render_chat(messages, variables)

    def _stage(self, request: ChatRequest, opening: str) -> Stage:
        """Return where the request's prompt leaves the reply."""
        if request.continue_final_message:
            return self.chat_format.stage_after_prefill("".join(map(_text_of, request.messages[-1:])))
        return self.chat_format.stage_after_prompt(opening)


def _has_strict_tools(request: ChatRequest) -> bool:
    return request.tool_choice != "none" and any(tool.function.strict for tool in request.tools)


def _text_of(message: Message) -> str:
    """Return a message's text, without its media."""
    if isinstance(message.content, list):
        return " ".join(str(part.get("text", "")) for part in message.content)
    return message.content or ""


async def _handler_of(request: Request) -> ChatHandler:
    """Return the application's chat handler."""
    return request.app.state.chat


# A route's parameter of this type receives the application's chat handler.
ChatDep = Annotated[ChatHandler, Depends(_handler_of)]
