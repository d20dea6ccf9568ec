"""The body of a request to Anthropic's Messages API, and the chat request that means the same."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tritium.errors import InputError
from tritium.server.chat.request import MAX_MESSAGES, MAX_TOOLS, ChatRequest, TranslatedRequest, log_hosted_tools
from tritium.server.protocol import JsonSchema
from tritium.server.routes.anthropic.blocks import (
    AnthropicTool,
    Block,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    chat_content,
)


class Turn(BaseModel):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]
    clear_at: Literal["next_user_message", "never"] | None = None  # when a system message stops being shown

    def blocks(self) -> Iterator[Block]:
        """Yield the turn's blocks, and those in its tool results."""
        for block in () if isinstance(self.content, str) else self.content:
            yield block
            if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
                yield from block.content

    def as_messages(self) -> list[dict[str, Any]]:
        """Return the turn as chat messages: one for each tool result, and then one with the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content, "tool_calls": []}]
        messages = []
        tool_calls = []
        thoughts = []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                messages.append(block.as_message())
            elif isinstance(block, ToolUseBlock):
                tool_calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)

        content = chat_content(self.content)
        if content or tool_calls or not (messages or self.role == "system"):
            message = {"role": self.role, "content": content, "tool_calls": tool_calls}
            if reasoning := " ".join(thoughts):
                message["reasoning_content"] = reasoning
            messages.append(message)
        return messages


class ToolChoice(BaseModel):
    """Whether the model may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | dict[str, Any]:
        """Return the choice in OpenAI's form."""
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    """Whether the model reasons, and for how many tokens."""

    type: str
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(BaseModel):
    """The JSON schema of the answer, and the reasoning effort."""

    format: JsonSchema | None = None
    effort: str | None = None


class MessagesRequest(TranslatedRequest):
    """The body of `/v1/messages` and of `/v1/messages/count_tokens`."""

    unsupported = TranslatedRequest.unsupported | dict.fromkeys(("mcp_servers", "container"))

    messages: list[Turn] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    system: str | list[TextBlock] = ""
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None

    @property
    def budget_tokens(self) -> int | None:
        """The most tokens that the reply may reason for, or None if there is no such limit."""
        if self.thinking and self.thinking.type != "disabled":
            return self.thinking.budget_tokens
        return None

    def as_chat(self) -> ChatRequest:
        """Return the chat request that means the same."""
        messages: list[dict[str, Any]] = []
        if self.system:
            messages.append({"role": "system", "content": chat_content(self.system)})
        last_user_index = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            is_cleared = turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user_index
            if not is_cleared:
                messages += turn.as_messages()

        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        output_format = self.output_config.format or self.output_format
        return self.chat_request(
            messages=messages,
            max_tokens=self.max_tokens,
            top_k=self.top_k,
            stop=self.stop_sequences,
            json_schema=output_format.schema_ if output_format else None,
            tools=[tool.as_chat_tool() for tool in self._callable_tools()],
            tool_choice=self.tool_choice.as_chat_choice(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )

    def _callable_tools(self) -> list[AnthropicTool]:
        """Return the tools that the model sees. Anthropic's own are left out, unless the request cannot do without."""
        loaded = self._loaded_tools()
        hosted = [tool for tool in loaded if tool.is_hosted]
        others = [tool for tool in loaded if not tool.is_hosted]
        for tool in hosted:
            is_named = self.tool_choice.type == "tool" and self.tool_choice.name == tool.name
            if is_named or (self.tool_choice.type == "any" and not others):
                raise InputError(f"tool_choice forces the tool {str(tool.type)[:80]!r}, which only Anthropic has")
        log_hosted_tools(str(tool.type) for tool in hosted)
        return others

    def _loaded_tools(self) -> list[AnthropicTool]:
        """Return the tools that are not deferred, and after them those that the conversation has loaded."""
        # Anthropic's own search is left out, and without it nothing would ever load a deferred tool.
        loads_all = any(tool.is_hosted and str(tool.type).startswith("tool_search") for tool in self.tools)
        known = {tool.name: tool for tool in self.tools}
        loaded = {name: tool for name, tool in known.items() if loads_all or not tool.defer_loading}

        def load(name: str) -> None:
            if name not in known:
                raise InputError(f"Tool reference {name[:128]!r} not found in available tools")
            loaded[name] = known[name]

        for block in chain.from_iterable(turn.blocks() for turn in self.messages):
            if isinstance(block, ToolReferenceBlock):
                load(block.tool_name)
            elif isinstance(block, ToolUseBlock) and block.name in known:
                load(block.name)
            elif isinstance(block, ToolChangeBlock):
                if block.type == "tool_removal":
                    loaded.pop(block.tool.name, None)
                elif definition := block.tool.definition:
                    known[definition.name] = definition
                    load(definition.name)
                else:
                    load(block.tool.name)
        if self.tool_choice.name in known:
            load(self.tool_choice.name)
        return list(loaded.values())
