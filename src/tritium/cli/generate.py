"""`tritium generate`."""

import json
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

import tritium
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log, progress_bar
from tritium.cli.result_file import (
    ExpectedResult,
    check_unused,
    format_result,
    open_results,
    resume_results,
    sort_results,
)
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.files import check_not_an_input, check_writable, has_content
from tritium.perf.prompt_files import Line, read_prompts

if TYPE_CHECKING:
    from tritium.engine.frontend.call import Call
    from tritium.engine.frontend.output_processor import Output


@with_engine_options
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Its answer is streamed.")] = None,
    input: Annotated[Path | None, typer.Option(help="A file of prompts: one a line, JSON Lines, JSON or CSV.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where results go, as JSON Lines. Default: stdout.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the prompts that --output lacks.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an --output that exists.")] = False,
    image: Annotated[list[str] | None, typer.Option(help="A picture's path or URL; may be repeated.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video's path or URL; may be repeated.")] = None,
    audio: Annotated[list[str] | None, typer.Option(help="A sound's path or URL; may be repeated.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--no-chat",
            help="Send text through the chat template. Default: for one prompt, if the model has one; not for a file.",
            show_default=False,
        ),
    ] = None,
    lora_path: Annotated[str | None, typer.Option(help="The adapter to use, by its name in --lora-paths.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: the checkpoint's, or 128.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the checkpoint's.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string; may be repeated.")] = None,
    sampling_params: Annotated[str, typer.Option(help="Any sampling parameters, as a JSON object.")] = "{}",
    return_logprob: Annotated[
        bool, typer.Option("--return-logprob", help="Add each output token's logprob to the result, which is JSON.")
    ] = False,
    top_logprobs_num: Annotated[int, typer.Option(help="Also add so many of the likeliest tokens at each place.")] = 0,
    *,
    options: dict[str, Any],
) -> None:
    """Answer one prompt, or a file of them."""
    parse_options(options)
    media = {"image_data": image, "video_data": video, "audio_data": audio}
    if audio and prompt is None and input is None:
        prompt = ""  # a transcription needs none
    if (prompt is None) == (input is None):
        raise InputError("give either a prompt or --input FILE")
    if prompt == "" and not any(media.values()):
        raise InputError("the prompt is empty")
    lines = read_prompts(input) if input else [Line("", {"prompt": prompt})]
    if resume and overwrite:
        raise InputError("give --resume or --overwrite, not both")
    if (resume or overwrite) and not output:
        raise InputError("--resume and --overwrite need --output FILE")
    if output:
        check_writable(output)
        check_not_an_input(output, filter(None, [input, *(image or ()), *(video or ()), *(audio or ())]))
        if not (resume or overwrite):
            check_unused(output)
    flags = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    params = _json_object(sampling_params) | {name: value for name, value in flags.items() if value is not None}
    params |= {"stop": stop} if stop else {}
    return_logprob = return_logprob or top_logprobs_num != 0

    with tritium.Engine(**options) as engine:
        engine.input_processor.params(params)  # so that a bad flag is not blamed on a line
        engine.input_processor.adapters.find(lora_path)
        if chat is None:
            chat = not input and engine.model_info.has_chat_template
        streams = not (input or output or return_logprob) and params.get("n", 1) == 1
        logprobs = {"return_logprob": return_logprob, "top_logprobs_num": top_logprobs_num}
        shared = media | logprobs | {"lora_path": lora_path}
        prompts = list(_arguments(lines, params, chat, any(media.values()), shared))
        call = engine.prepare(prompts, stream=streams, labels=[line.place or None for line in lines])
        expected = _expected_results(call, lines)
        start = time.perf_counter()
        with _aborting_on_signals(call) as interrupts:
            if streams:
                finished = [_stream(call)]
            else:
                with _destination(output, resume, overwrite, expected) as (file, saved):
                    call.skip(saved)
                    finished = _write(call, file, interrupts, expected, saved)
        seconds = time.perf_counter() - start

    tokens, reasons = sum(meta["completion_tokens"] for meta in finished), [meta["finish_reason"] for meta in finished]
    failures = [reason["message"] for reason in reasons if reason["type"] == "abort"]
    if interrupts and not streams:
        advice = "; --resume runs the rest" if output else ""
        print(f"interrupted: {len(finished)} of {len(call.requests)} results were written{advice}", file=sys.stderr)
    elif failures and not interrupts:
        print(f"error: {len(failures)} of {len(finished)} requests failed: {failures[0]}", file=sys.stderr)
    elif streams and reasons[0]["type"] == "length":
        print("(the answer was cut at --max-new-tokens or the end of the context)", file=sys.stderr)
    print(f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} tokens/s", file=sys.stderr)
    raise typer.Exit(130 if interrupts else int(bool(failures)))


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    except (ValueError, RecursionError) as error:
        raise InputError(f"--sampling-params is not JSON: {error}") from None
    raise InputError("--sampling-params must be a JSON object")


def _arguments(
    lines: list[Line], params: dict[str, Any], chat: bool, has_media: bool, shared: dict[str, Any]
) -> Iterator[Any]:
    """Yield each line's place and request. `shared` holds the arguments that all requests have."""
    from tritium.engine.frontend.arguments import Arguments

    for index, line in enumerate(lines):
        source = line.source
        if chat and "prompt" in source and (source["prompt"] or has_media):
            source = {"messages": [{"role": "user", "content": source["prompt"]}]}
        own = params if line.max_new_tokens is None else params | {"max_new_tokens": line.max_new_tokens}
        yield Arguments(sampling_params=own, rid=str(index), **source, **shared)


def _expected_results(call: "Call", lines: list[Line]) -> list[ExpectedResult]:
    """Describe each result by its index. A line has `n` results in a row."""
    samples_per_line = len(call.requests) // len(lines)
    return [
        ExpectedResult(request.request_id, request.prompt_tokens, lines[index // samples_per_line].extras)
        for index, request in enumerate(call.requests)
    ]


@contextmanager
def _destination(
    output: Path | None, resume: bool, overwrite: bool, expected: list[ExpectedResult]
) -> Iterator[tuple[TextIO, set[int]]]:
    """Give the open file for results, and the indices of those that it already holds."""
    if output is None:
        yield sys.stdout, set()
        return
    with open_results(output) as file:
        if resume and has_content(output):
            saved = resume_results(output, file, expected)
            log(f"{output} already has {len(saved)} of {len(expected)} results")
            yield file, saved
            sort_results(output)
        else:
            if overwrite and has_content(output):
                file.truncate(0)
            check_unused(output)  # another run may have written it while the model loaded
            yield file, set()


@contextmanager
def _aborting_on_signals(call: "Call") -> Iterator[list[int]]:
    """An interrupt aborts the requests instead of raising, so it cannot fall between a result and its line."""
    received: list[int] = []

    def abort(number: int, frame: object) -> None:
        received.append(number)
        call.abandon()

    # A signal that is ignored, as nohup leaves SIGHUP, stays ignored.
    numbers = (
        each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
    )
    previous = {number: signal.signal(number, abort) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _stream(call: "Call") -> Any:
    shown = 0
    for result in call.outputs():
        print(result["text"][shown:], end="", flush=True)
        shown = len(result["text"])
    print()
    return result["meta_info"]


def _write(
    call: "Call", file: TextIO, interrupts: list[int], expected: list[ExpectedResult], saved: set[int]
) -> list[Any]:
    """Each result goes out once those before it have. After an interrupt, the ones that it cut short are left out."""
    held: dict[int, Output] = {}
    unwritten = deque(index for index in range(len(expected)) if index not in saved)
    written: list[Any] = []
    if not unwritten:
        return written

    def write(result: Any) -> None:
        if not (interrupts and result["meta_info"]["finish_reason"]["type"] == "abort"):
            print(format_result(result, expected[result["index"]].extras), file=file, flush=True)
            written.append(result["meta_info"])

    with progress_bar("generating", len(unwritten)) as advance:
        try:
            for result in call.outputs():
                held[result["index"]] = result
                while unwritten and unwritten[0] in held:
                    write(held.pop(unwritten.popleft()))
                advance(1)
        finally:
            for index in sorted(held):  # only after a failure
                write(held[index])
    return written
