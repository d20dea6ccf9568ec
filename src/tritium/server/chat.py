"""The one chat path. OpenAI's chat route is its form; the Responses and Anthropic routes translate to it."""

import json
import secrets
import string
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tritium.batch.params import GRAMMARS
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.call import Call
from tritium.engine.frontend.conversation import split_messages
from tritium.engine.frontend.output_processor import Output
from tritium.errors import InputError
from tritium.server.bodies import Generation
from tritium.server.chat_format import ChatFormat
from tritium.server.reasoning_budget import ReasoningBudget
from tritium.server.replies import Reply
from tritium.server.service import Service
from tritium.server.wire import Body

MAX_TOOLS, MAX_MESSAGES = 512, 65536
# They are arguments of the function that renders a template, not variables in it.
_RESERVED = {"chat_template", "conversation", "messages", "tokenize", "tokenizer_kwargs", "tools"}
_TOOLS_TEXT = (
    'You can call these functions:\n%s\nTo call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
)


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = ""
    parameters: dict[str, Any] | None = None

    def schema_of_arguments(self) -> dict[str, Any]:
        """As in a function's signature, arguments that are not named do not exist, unless the schema says so."""
        is_plain = (self.parameters or {}).keys() <= {"type", "properties", "required", "$defs", "title", "description"}
        return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **(self.parameters or {})}


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(BaseModel):
    id: str = ""
    function: Called


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")
    role: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_calls: list[PastCall] | None = Field(None, max_length=MAX_TOOLS)


class ChatRequest(Generation):
    unsupported = Generation.unsupported | {"truncate_prompt_tokens": -1}
    unsupported |= dict.fromkeys(("chat_template", "documents", "add_special_tokens", "echo", "reasoning", "thinking"))

    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=128)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    separate_reasoning: bool = True
    include_reasoning: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _translate_other_spellings(cls, given: Any) -> Any:
        """Follow DeepSeek's `thinking` and OpenRouter's `reasoning`, where a field of this route means the same."""
        if not isinstance(given, dict):
            return given
        given = dict(given)
        if given.get("thinking") in ({"type": "enabled"}, {"type": "disabled"}):
            given.setdefault("enable_thinking", given.pop("thinking")["type"] == "enabled")
        if isinstance(given.get("reasoning"), dict) and given["reasoning"].keys() == {"effort"}:
            given.setdefault("reasoning_effort", given.pop("reasoning")["effort"])
        return given


class TranslatedRequest(Body):
    """A request of another chat API, which becomes a `ChatRequest`."""

    # These APIs have no place for several choices, and their routes give no logprobs.
    unsupported = ChatRequest.unsupported | {"n": 1, "logprobs": None, "top_logprobs": None}

    model: str = ""
    lora_path: str | None = None
    cache_salt: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def chat_request(self, **translated: Any) -> ChatRequest:
        """Return the chat request with these fields, and with every field of the chat route's that came besides."""
        shared = self.model_dump(include=set(TranslatedRequest.model_fields))
        known = ChatRequest.model_fields.keys() - self.unsupported.keys()
        extras = {name: value for name, value in (self.model_extra or {}).items() if name in known}
        given = {name: value for name, value in translated.items() if value is not None}
        return ChatRequest.model_validate(shared | extras | given)


class Delta(NamedTuple):
    """What is new in one choice."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # as OpenAI streams them
    output: Any
    finish_reason: str | None


class Chat:
    def __init__(self, service: Service) -> None:
        self.service, self.chat_format = service, ChatFormat(service.input_processor, service.options)

    async def prepare(self, request: ChatRequest) -> tuple[Call, Callable[[], Any]]:
        """The engine's call, and what makes a parser for each choice."""
        self.service.reserve(1)
        pool = "grammar" if request.tool_choice not in ("auto", "none") or request.is_constrained else "quick"
        arguments, parser = await self.service.off_loop(lambda: self._arguments(request), pool)
        return await self.service.prepare([arguments], request.stream), parser

    async def start(self, request: ChatRequest) -> AsyncIterator[Delta]:
        return await self.submit(request, *await self.prepare(request))

    async def submit(self, request: ChatRequest, call: Call, parser: Callable[[], Any]) -> AsyncIterator[Delta]:
        return _deltas(await self.service.submit(call), parser, None if request.parallel_tool_calls else 1)

    async def start_within_budget(
        self, request: ChatRequest, budget_tokens: int | None
    ) -> tuple[int, AsyncIterator[Delta]]:
        """Start a reply that reasons for at most this many tokens. Return its prompt's length, and its deltas."""
        call, parser = await self.prepare(request)
        job = call.jobs[0]
        if budget_tokens is None or budget_tokens >= job.params.max_new_tokens or not self.chat_format.reasoning_end():
            return job.prompt_tokens, await self.submit(request, call, parser)
        if request.ebnf:
            raise InputError("thinking.budget_tokens cannot go with ebnf, which says itself where reasoning ends")

        def make_budget() -> ReasoningBudget:
            opening = self._opening(request, self._settings(request))
            if job.params.grammar:
                # The first grammar begins with the reasoning, which the rest of the reply must not repeat.
                closing = self.chat_format.reasoning_end()
                params = self._arguments(request, closing.partition("<|start|>")[0])[0].sampling_params
                grammar = self.service.input_processor.params(params).grammar
            else:
                closing = self.chat_format.reasoning_end(
                    then_answers=not request.tools or request.tool_choice == "none"
                )
                grammar = None
            return ReasoningBudget(self.service, self.chat_format, call, budget_tokens, opening, closing, grammar)

        budget = await self.service.off_loop(make_budget, "grammar" if job.params.grammar else "quick")
        self.service.on_exit(budget.abandon)
        outputs = await self.service.submit(call, budget.enforce)
        return job.prompt_tokens, _deltas(outputs, parser, None if request.parallel_tool_calls else 1)

    async def count_tokens(self, request: ChatRequest) -> int:
        """Also of a prompt that is too long to run."""
        self.service.reserve(1)
        service, reader = self.service, self.service.input_processor.reader
        arguments = (await service.off_loop(lambda: self._arguments(request)))[0]
        return await service.off_loop(lambda: len(reader.read(arguments).tokens), service.pool_for([arguments]))

    def _arguments(self, request: ChatRequest, opening: str = "") -> tuple[Arguments, Callable[[], Any]]:
        chat_format, input_processor, choice = self.chat_format, self.service.input_processor, request.tool_choice
        params = request.sampling_params(input_processor.max_len)
        settings = self._settings(request)
        opening = opening or self._opening(request, settings)

        schemas = {each.function.name: each.function.schema_of_arguments() for each in request.tools}
        listed = [each.model_dump(exclude_none=True) for each in request.tools] if choice != "none" else []
        messages = [self._message(each) for each in request.messages]
        if "tools" in chat_format.template:
            settings |= {"tools": listed} if listed else {}
        elif listed or "tool_calls" not in chat_format.template:
            _describe_tools(messages, listed)

        if choice not in ("auto", "none"):
            forced = [choice.function.name] if isinstance(choice, Tool) else list(schemas)
            if not forced or forced[0] not in schemas:
                raise InputError("tool_choice asks for a call, but `tools` has no such function")
            if chat_format.declared:
                raise InputError("tool_choice cannot force a call in this model's format; use auto")
            several = request.parallel_tool_calls and choice == "required"
            params |= dict.fromkeys((*GRAMMARS, "stop"))
            params["ebnf"] = chat_format.calls_grammar(opening, {name: schemas[name] for name in forced}, several)
        elif chat_format.reasons and (grammar := input_processor.params(params).grammar) and grammar[0] != "ebnf":
            given = json.loads(grammar[1]) if grammar[0] == "json_schema" else grammar[1]
            params |= {grammar[0]: None, "ebnf": chat_format.answer_grammar(opening, grammar[0], given)}
            if grammar[0] == "json_schema":
                input_processor.grammars.compiled(*grammar)  # so that a fault is told in the user's own terms
        elif chat_format.thinking and params.get("ebnf") and chat_format.thinking[1] not in params["ebnf"]:
            opening = ""  # the grammar leaves no room for reasoning

        def parser() -> Any:
            parses = request.separate_reasoning or listed
            manner = request.skip_special_tokens is not False, request.continue_final_message
            return chat_format.parser(opening, schemas if listed else {}, listed or None, *manner) if parses else None

        params |= {"skip_special_tokens": False} if parser() else {}
        scoring = {"return_logprob": request.logprobs, "top_logprobs_num": request.top_logprobs, "raw_logprobs": True}
        names = {"cache_salt": request.cache_salt, "rid": request.rid, **request.bootstrap()}
        names["lora_path"] = self.service.adapter_for(request.model, request.lora_path)
        return Arguments(None, params, messages=messages, chat_template_kwargs=settings, **scoring, **names), parser  # type: ignore[arg-type]

    def _settings(self, request: ChatRequest) -> dict[str, Any]:
        """Return the chat template's variables."""
        settings = dict(request.chat_template_kwargs)
        for name in settings.keys() & _RESERVED:
            raise InputError(f"chat_template_kwargs cannot set {name}")
        if request.enable_thinking is not None:
            settings.setdefault("enable_thinking", request.enable_thinking)
        if effort := request.reasoning_effort:
            settings = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | settings
        if not request.add_generation_prompt:
            settings["add_generation_prompt"] = False
        if request.continue_final_message:
            settings |= {"add_generation_prompt": False, "continue_final_message": True}
        return settings

    def _opening(self, request: ChatRequest, settings: dict[str, Any]) -> str:
        """How a prompt ends with these settings: a template may open the reasoning, or close it."""
        if not (self.chat_format.reasons or self.chat_format.declared):
            return ""
        if request.continue_final_message:
            return self.chat_format.opening_after(str([each.content for each in request.messages[-1:]]))
        input_processor = self.service.input_processor
        messages = split_messages([{"role": "user", "content": "?"}], {}, {}, input_processor.reader.takes_parts)[0]
        return input_processor.prompt_tokenizer.render(messages, settings, input_processor.reader.template)

    def _message(self, message: Message) -> dict[str, Any]:
        """As templates expect it."""
        own = message.model_dump(exclude_none=True)
        if message.role == "developer" and "developer" not in self.chat_format.template:
            own["role"] = "system"
        if message.role == "assistant":
            own.setdefault("content", "")
        if "reasoning_content" in own and self.chat_format.is_harmony:
            own["thinking"] = own["reasoning_content"]
        if not own.get("tool_calls"):
            own.pop("tool_calls", None)
        for call in own.get("tool_calls", ()):
            call["type"], function = "function", call["function"]
            if isinstance(function["arguments"], str):
                try:
                    function["arguments"] = json.loads(function["arguments"] or "{}")
                except (ValueError, RecursionError) as error:
                    raise InputError(f"the arguments of an earlier tool call are not JSON: {error}") from None
        return own


def _describe_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """For a template that knows nothing of tools, they and the earlier calls become text."""

    def append(message: dict[str, Any], text: str) -> None:
        content = message.get("content") or []
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if content and isinstance(content[-1].get("text"), str):  # a part of its own would get a space before it
            message["content"] = [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}\n{text}"}]
        else:
            message["content"] = [*content, {"type": "text", "text": "\n" * bool(content) + text}]

    for message in messages:
        for call in message.pop("tool_calls", ()):
            append(message, f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>")
        message["role"] = "user" if message["role"] == "tool" else message["role"]
    if tools and messages:
        messages[:0] = [{"role": "system"}] * (messages[0]["role"] != "system")
        append(messages[0], _TOOLS_TEXT % "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools))


async def _deltas(outputs: AsyncIterator[Output], parser: Callable[[], Any], most: int | None) -> AsyncIterator[Delta]:
    choices: dict[int, tuple[Any, Reply]] = {}
    async for output in outputs:
        reason, (parse, sent) = (
            output["meta_info"]["finish_reason"],
            choices.get(output["index"]) or (parser(), Reply()),
        )
        reply = parse(output["text"], bool(reason)) if parse else Reply(content=output["text"])
        choices[output["index"]] = parse, reply
        calls = [
            {"index": i, "id": _call_id(), "type": "function", "function": call._asdict()}
            for i, call in enumerate(reply.calls[len(sent.calls) : most], len(sent.calls))
        ]
        finish_reason = (
            None if not reason else "tool_calls" if reply.calls and reason["type"] == "stop" else reason["type"]
        )
        yield Delta(
            reply.reasoning[len(sent.reasoning) :], reply.content[len(sent.content) :], calls, output, finish_reason
        )


def _call_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


async def blocks(deltas: AsyncIterator[Delta]) -> AsyncIterator[tuple[str, Any]]:
    """One choice as blocks: ("open", kind), ("more", text) and ("close", whole text); then each call; then the end."""
    kind, text, calls = "", "", []
    async for delta in deltas:
        for own_kind, more in (("reasoning", delta.reasoning), ("content", delta.content)):
            if more and own_kind != kind:
                if kind:
                    yield "close", text
                kind, text = own_kind, ""
                yield "open", kind
            if more:
                text += more
                yield "more", more
        calls += delta.calls
    if kind:
        yield "close", text
    for call in calls:
        yield "call", call
    yield "end", delta


async def _chat(request: Request) -> Chat:
    return request.app.state.chat


Chatting = Annotated[Chat, Depends(_chat)]
