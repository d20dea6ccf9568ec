"""The tools and the content blocks of Anthropic's Messages API, and the chat messages' parts that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tritium.server.chat.request import Function, Tool

_ERROR_LABEL = "Error:"


class AnthropicTool(BaseModel):
    """An entry of `tools`. One of any other type than `custom` is Anthropic's own, and comes without a schema."""

    type: str | None = None
    name: str = ""
    description: str | None = ""
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # the model sees it only once the conversation refers to it

    @model_validator(mode="after")
    def _check_schema(self) -> "AnthropicTool":
        if self.type in (None, "custom", "function") and self.input_schema is None:
            raise ValueError("a tool needs a name and an input_schema")
        return self

    @property
    def is_hosted(self) -> bool:
        """Whether only Anthropic can run or describe the tool."""
        return self.input_schema is None

    def as_chat_tool(self) -> Tool:
        """Return the tool in OpenAI's form."""
        function = Function(
            name=self.name, description=self.description or "", parameters=self.input_schema, strict=self.strict
        )
        return Tool(function=function)


class TextBlock(BaseModel):
    """A content block of text."""

    type: Literal["text"]
    text: str


class ImageSource(BaseModel):
    """Where an image comes from."""

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(BaseModel):
    """A content block with an image."""

    type: Literal["image"]
    source: ImageSource


class DocumentSource(BaseModel):
    """What a document holds: plain text in `data`, or blocks in `content`."""

    type: str
    data: str = ""
    content: str | list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""

    @model_validator(mode="after")
    def _refuse_files(self) -> "DocumentSource":
        if self.type not in ("text", "content"):
            raise ValueError("a document's source must be of type text or content; PDFs and files are not supported")
        return self


class DocumentBlock(BaseModel):
    """A document that the model reads."""

    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(BaseModel):
    """A text that a search has found."""

    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]


class ToolReferenceBlock(BaseModel):
    """A part of a tool's result that loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str


class ChangedTool(BaseModel):
    """The tool that a system message adds or removes: one of `tools` by its name, or a new one."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: AnthropicTool | None = None


class ToolChangeBlock(BaseModel):
    """A part of a system message that changes which tools the model has."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class ThinkingBlock(BaseModel):
    """The reasoning of an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    """A tool call of an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_ReadableBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(BaseModel):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_ReadableBlock, Field(discriminator="type")]] = ""
    is_error: bool | None = None

    def as_message(self) -> dict[str, Any]:
        """Return the result as a chat message. Chat templates have no place for `is_error`, so the content says it."""
        content = chat_content(self.content)
        if self.is_error and isinstance(content, str):
            content = f"{_ERROR_LABEL} {content}"
        elif self.is_error:
            content = [_text_part(_ERROR_LABEL), *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[
    _ReadableBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock, Field(discriminator="type")
]


def chat_content(content: str | Sequence[Block]) -> str | list[Any]:
    """Return the text and the images of a content, as a chat message holds them."""
    if isinstance(content, str):
        return content
    parts = []
    for block in content:
        if isinstance(block, TextBlock):
            parts.append(_text_part(block.text))
        elif isinstance(block, ImageBlock):
            parts.append({"type": "image", "url": block.source.url or f"data:;base64,{block.source.data}"})
        elif isinstance(block, DocumentBlock):
            body = block.source.data if block.source.type == "text" else block.source.content
            parts += _document_parts(body, title=block.title, context=block.context)
        elif isinstance(block, SearchResultBlock):
            parts += _document_parts(block.content, title=block.title, source=block.source)
        elif isinstance(block, ToolReferenceBlock):
            parts.append(_text_part(f"The tool {block.tool_name} is loaded."))
    return parts


def _document_parts(body: str | Sequence[Block], **headings: str | None) -> list[dict[str, Any]]:
    """Return a document between tags, so that the model can tell it from the question beside it."""
    opening = "<document>\n" + "".join(f"<{name}>{text}</{name}>\n" for name, text in headings.items() if text)
    closing = "\n</document>"
    if isinstance(body, str):
        return [_text_part(opening + body + closing)]
    return [_text_part(opening), *chat_content(body), _text_part(closing)]


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
