"""`tritium chat`: a conversation in the terminal, with a model or with a running server."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Annotated, Any, TextIO

import typer

import tritium
from tritium.cli.chat_client import ChatClient
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log
from tritium.engine.config.validation import parse_options
from tritium.errors import EngineError, InputError

_HELP = """/clear starts a new conversation, and /exit or Ctrl-D leaves. Ctrl-C stops a reply.
A line that ends with \\ goes on in the next."""
_COMMAND = re.compile(r"/[a-z]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with these, a text could command the terminal
_DIM = "\x1b[2m"
_PLAIN = "\x1b[0m"


@with_engine_options
def chat(
    url: Annotated[str | None, typer.Option(help="A running server to talk to, in place of loading a model.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The key of the server at --url.", envvar="OPENAI_API_KEY")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="Whether to reason. Default: the model's.", show_default=False),
    ] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="How much to reason, such as low or high.")] = None,
    lora_path: Annotated[str | None, typer.Option(help="The adapter to use, by its name in --lora-paths.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the checkpoint's.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Sample among the likeliest tokens up to this sum.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Talk with a model, or with a running server."""
    flags = {
        "model": options.pop("model_path", None) if url is not None else None,
        "max_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "reasoning_effort": reasoning_effort,
        "lora_path": lora_path,
        "chat_template_kwargs": None if thinking is None else {"enable_thinking": thinking, "thinking": thinking},
    }
    settings = {name: value for name, value in flags.items() if value is not None}
    with _connect(url, api_key, options) as client:
        settings.setdefault("model", client.first_model())  # this also shows at once whether the server is there
        status = _Session(client, settings, system).run()
    raise typer.Exit(status)


@contextmanager
def _connect(url: str | None, api_key: str | None, options: dict[str, Any]) -> Iterator[ChatClient]:
    """Give a client of the server at the URL, or else of a model that is loaded for the block."""
    if url is not None:
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise InputError(f"--{flag} is for loading a model, so it cannot go with --url")
        yield ChatClient(url, api_key)
        return
    if "model_path" not in options:
        raise InputError("give --model M, or --url with the address of a running server")
    parse_options(options)  # so that a bad option fails before torch is imported

    from tritium.server.private import serve_privately

    with tritium.Engine(**options) as engine:
        if engine.model_info.task != "generate":
            raise InputError("this model generates no text")
        if not engine.model_info.has_chat_template:
            raise InputError("this model has no chat template; give one with --chat-template, or use `generate`")
        with serve_privately(engine) as server:
            yield ChatClient(server.url, server.api_key)


class _Session:
    """One run of the command. It reads a person at a terminal, or else a message from each line of a pipe."""

    def __init__(self, client: ChatClient, settings: dict[str, Any], system: str | None) -> None:
        self.client = client
        self.settings = settings
        self.system_messages = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self.is_interactive = sys.stdin.isatty()

    def run(self) -> int:
        """Answer messages until the input ends, and return the exit status. Without a terminal, a failure ends it."""
        if self.is_interactive:
            _enable_line_editing()
            log(_printable(f"Talking with {self.settings['model']}.\n{_HELP}", sys.stderr))
        while True:
            try:
                text = self._read_message()
                if text.strip() in ("/exit", "/quit"):
                    return 0
                self._act_on(text)
            except EOFError:
                self._end_line()
                return 0
            except KeyboardInterrupt:
                if not self.is_interactive:
                    raise
                self._end_line()
            except UnicodeDecodeError:
                raise InputError(f"the input is not in the encoding {sys.stdin.encoding}") from None
            except EngineError as error:
                log(_printable(f"error: {error}", sys.stderr))
                if not self.is_interactive:
                    return 1
                log("(that message was left out of the conversation; /clear starts a new one)")

    def _end_line(self) -> None:
        if self.is_interactive:
            log("")

    def _read_message(self) -> str:
        lines = [self._read_line("\n> ")]
        while self.is_interactive and lines[-1].endswith("\\"):
            lines[-1] = lines[-1].removesuffix("\\")
            lines.append(self._read_line("  "))
        return "\n".join(lines)

    def _read_line(self, prompt: str) -> str:
        if self.is_interactive and sys.stdout.isatty():
            return input(prompt)
        if self.is_interactive:  # `input` would put its prompt among the answers
            print(prompt, end="", file=sys.stderr, flush=True)
        return input()

    def _act_on(self, text: str) -> None:
        """Run a command, or answer a message."""
        command = text.strip()
        if command == "/clear":
            self.turns.clear()
            log("(a new conversation)")
        elif command == "/help":
            log(_HELP)
        elif _COMMAND.fullmatch(command):
            log(f"{command} is no command.\n{_HELP}")
        elif command:
            self._answer({"role": "user", "content": text})

    def _answer(self, question: dict[str, str]) -> None:
        """Stream the reply to a message. Both join the conversation, unless the reply fails or stops with no answer."""
        body = self.settings | {"messages": [*self.system_messages, *self.turns, question]}
        printer = _ReplyPrinter()
        finish_reason = None
        try:
            with closing(printer), closing(self.client.stream(body)) as pieces:
                for piece in pieces:
                    printer.add(piece.reasoning, piece.content)
                    finish_reason = piece.finish_reason or finish_reason
        except KeyboardInterrupt:
            if not self.is_interactive:
                raise
            log("(stopped)")
            if not printer.content:
                return
        if finish_reason == "length":
            log("(the answer was cut at --max-new-tokens or the end of the context)")
        answer = {"role": "assistant", "content": printer.content}
        if printer.reasoning:
            answer["reasoning_content"] = printer.reasoning
        self.turns += [question, answer]


class _ReplyPrinter:
    """Collects one reply, and prints it as it grows: the answer to stdout, and the reasoning, dimmed, to stderr."""

    def __init__(self) -> None:
        self.reasoning = ""
        self.content = ""
        self.is_reasoning = False

    def add(self, reasoning: str, content: str) -> None:
        """Add new text of either kind."""
        if reasoning:
            heading = "" if self.is_reasoning else "Thinking: "
            self.is_reasoning = True
            self.reasoning += reasoning
            text = heading + _printable(reasoning, sys.stderr)
            print(f"{_DIM}{text}{_PLAIN}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
        if content:
            self._end_reasoning()
            self.content += content
            print(_printable(content, sys.stdout), end="", flush=True)

    def close(self) -> None:
        """End the reply's last line."""
        self._end_reasoning()
        if self.content:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self.is_reasoning:
            log("" if self.reasoning.endswith("\n") else "\n")
            self.is_reasoning = False


def _printable(text: str, file: TextIO) -> str:
    """Return a text without control characters if it goes to a terminal."""
    return _CONTROL_CHARACTER.sub("", text) if file.isatty() else text


def _enable_line_editing() -> None:
    """Give `input` editing keys and a history, where Python has them."""
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines make one message
