"""Runs a chat request: builds its prompt and its grammar, submits it, and parses what comes back."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from tritium.batch.params import GRAMMARS
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.call import Call
from tritium.errors import InputError
from tritium.server.chat.deltas import Delta, ParserFactory, ReplyParser, to_deltas
from tritium.server.chat.formats import ChatFormat
from tritium.server.chat.messages import template_message, template_variables
from tritium.server.chat.reasoning_budget import ReasoningBudget
from tritium.server.chat.replies import Schemas
from tritium.server.chat.request import ChatRequest, Tool
from tritium.server.service import Service


class ChatPrompt(NamedTuple):
    """A chat request as the engine takes it, and how to read its replies."""

    arguments: Arguments
    make_parser: ParserFactory


class StartedReply(NamedTuple):
    """A reply that the engine has accepted."""

    prompt_tokens: int
    deltas: AsyncIterator[Delta]


class ChatHandler:
    """Serves the chat requests of all three chat APIs.

    `opening` is the last part of a prompt, with which the chat template opens the assistant's reply. It may begin the
    reasoning, as `<think>` does, or close it, and both the parser and a grammar must know which.
    """

    def __init__(self, service: Service) -> None:
        self.service = service
        self.input_processor = service.input_processor
        self.chat_format = ChatFormat(service.input_processor, service.options)

    async def start(self, request: ChatRequest, budget_tokens: int | None = None) -> StartedReply:
        """Submit a request. With `budget_tokens`, its reply reasons for at most that many tokens."""
        service = self.service
        service.reserve(1)
        pool = "grammar" if request.forces_tool_call or request.has_grammar else "quick"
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
        return StartedReply(prepared.prompt_tokens, to_deltas(outputs, prompt.make_parser, request.max_tool_calls))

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
        if call.requests[0].params.grammar:
            # The first grammar begins with the reasoning, which the rest of the reply must not repeat.
            closing = self.chat_format.reasoning_end()
            after_reasoning = self._build_prompt(request, opening=closing.partition("<|start|>")[0])
            answer_grammar = self.input_processor.params(after_reasoning.arguments.sampling_params).grammar
        else:
            may_call_tools = request.tools and request.tool_choice != "none"
            closing = self.chat_format.reasoning_end(then_answers=not may_call_tools)
            answer_grammar = None
        return ReasoningBudget(self.chat_format, call, budget_tokens, opening, closing, answer_grammar)

    def _build_prompt(self, request: ChatRequest, opening: str = "") -> ChatPrompt:
        """Translate a request for the engine. An `opening` replaces the one that the template would give."""
        chat_format = self.chat_format
        params = request.sampling_params(self.service.model_info.max_len)
        variables = template_variables(request)
        opening = opening or self._opening(request, variables)

        schemas = {tool.function.name: tool.function.arguments_schema() for tool in request.tools}
        tools = [] if request.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in request.tools]
        messages = [template_message(message) for message in request.messages]
        if tools:
            variables["tools"] = tools

        if request.forces_tool_call:
            params |= dict.fromkeys((*GRAMMARS, "stop"))
            params["ebnf"] = self._forced_call_grammar(request, schemas, opening)
        elif answer_grammar := self._grammar_after_reasoning(params, opening):
            params |= dict.fromkeys(GRAMMARS)
            params["ebnf"] = answer_grammar
        elif chat_format.thinking and params.get("ebnf") and chat_format.thinking[1] not in params["ebnf"]:
            opening = ""  # the grammar leaves no room for reasoning

        def make_parser() -> ReplyParser | None:
            """Return a parser for one reply's reasoning and tool calls, or None if the reply is taken as it is."""
            if not (request.separate_reasoning or tools):
                return None
            return chat_format.parser(
                opening,
                schemas if tools else {},
                tools or None,
                hides_special=request.skip_special_tokens is not False,
                continues=request.continue_final_message,
            )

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

    def _forced_call_grammar(self, request: ChatRequest, schemas: Schemas, opening: str) -> str:
        """Return the Lark grammar of a reply that must call the tools that `tool_choice` allows."""
        choice = request.tool_choice
        names = [choice.function.name] if isinstance(choice, Tool) else list(schemas)
        if not names or names[0] not in schemas:
            raise InputError("tool_choice asks for a call, but `tools` has no such function")
        if self.chat_format.declared:
            raise InputError("tool_choice cannot force a call in this model's format; use auto")
        allows_several = request.parallel_tool_calls and choice == "required"
        return self.chat_format.calls_grammar(opening, {name: schemas[name] for name in names}, allows_several)

    def _grammar_after_reasoning(self, params: dict[str, Any], opening: str) -> str | None:
        """Return a Lark grammar that lets the model reason before it follows the request's JSON schema or regex.

        It is None if the model does not reason, or if the request has neither.
        """
        if not self.chat_format.reasons:
            return None
        grammar = self.input_processor.params(params).grammar
        if not grammar:
            return None
        kind, source = grammar
        if kind == "ebnf":
            return None
        if kind == "regex":
            return self.chat_format.answer_grammar(opening, kind, source)
        lark = self.chat_format.answer_grammar(opening, kind, json.loads(source))
        self.input_processor.grammars.compiled(kind, source)  # so that a fault is told in the user's own terms
        return lark

    def _opening(self, request: ChatRequest, variables: dict[str, Any]) -> str:
        """Return a text that ends as the request's prompt does, as far as reasoning goes."""
        if not (self.chat_format.reasons or self.chat_format.declared):
            return ""
        if request.continue_final_message:
            last_content = [message.content for message in request.messages[-1:]]
            return self.chat_format.opening_after(str(last_content))
        return self.input_processor.reader.render_chat([{"role": "user", "content": "?"}], variables)


async def _handler_of(request: Request) -> ChatHandler:
    """Return the application's chat handler."""
    return request.app.state.chat


# A route's parameter of this type receives the application's chat handler.
ChatDep = Annotated[ChatHandler, Depends(_handler_of)]
