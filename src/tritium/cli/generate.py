"""`tritium generate`: streams the answer to one prompt, or runs a file of prompts."""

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
    from tritium.engine.frontend.arguments import Arguments
    from tritium.engine.frontend.call import Call
    from tritium.engine.frontend.output_processor import MetaInfo, Output

_INTERRUPTED_STATUS = 130


@with_engine_options
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Its answer is streamed.")] = None,
    input: Annotated[Path | None, typer.Option(help="A file of prompts: one a line, JSON Lines, JSON or CSV.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where results go, as JSON Lines. Default: stdout.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the prompts that --output lacks.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an --output that exists.")] = False,
    image: Annotated[list[str] | None, typer.Option(help="An image's path or URL; may be repeated.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video's path or URL; may be repeated.")] = None,
    audio: Annotated[list[str] | None, typer.Option(help="An audio file's path or URL; may be repeated.")] = None,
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
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens up to this sum.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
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
    parse_options(options)  # so that a bad option fails before torch is imported
    media_files = [*(image or ()), *(video or ()), *(audio or ())]
    if audio and prompt is None and input is None:
        prompt = ""  # a transcription needs none
    lines = _read_lines(prompt, input, has_media=bool(media_files))
    _check_output(output, resume, overwrite, inputs=[input, *media_files] if input else [*media_files])

    param_flags = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop or None,
    }
    params = _parse_params(sampling_params) | {name: value for name, value in param_flags.items() if value is not None}
    return_logprob = return_logprob or top_logprobs_num != 0
    streams = not (input or output or return_logprob) and params.get("n", 1) == 1
    shared_arguments = {
        "image_data": image,
        "video_data": video,
        "audio_data": audio,
        "return_logprob": return_logprob,
        "top_logprobs_num": top_logprobs_num,
        "lora_path": lora_path,
    }

    with tritium.Engine(**options) as engine:
        # These two are checked first, so that a bad flag is not blamed on a line.
        engine.input_processor.params(params)
        engine.input_processor.adapters.find(lora_path)
        if chat is None:
            chat = not input and engine.model_info.has_chat_template
        prompts = _make_prompts(lines, params, chat, bool(media_files), shared_arguments)
        call = engine.prepare(prompts, stream=streams, labels=[line.place or None for line in lines])
        expected = _expected_results(call, lines)

        start = time.perf_counter()
        with _abort_on_signals(call) as interrupts:
            if streams:
                finished = [_stream_text(call)]
            else:
                with _open_destination(output, resume, overwrite, expected) as (file, saved):
                    call.skip(saved)
                    finished = _write_results(call, file, interrupts, expected, saved)
        seconds = time.perf_counter() - start

    if interrupts:
        status = _INTERRUPTED_STATUS
        if not streams:
            advice = "; --resume runs the rest" if output else ""
            log(f"interrupted: {len(finished)} of {len(call.requests)} results were written{advice}")
    else:
        status = _report_endings(finished, streams)
    num_tokens = sum(meta_info["completion_tokens"] for meta_info in finished)
    log(f"{num_tokens} tokens in {seconds:.1f} s, {num_tokens / seconds:.1f} tokens/s")
    raise typer.Exit(status)


def _read_lines(prompt: str | None, prompt_file: Path | None, has_media: bool) -> list[Line]:
    """Return the requests to run: those of the file, or one for the prompt."""
    if (prompt is None) == (prompt_file is None):
        raise InputError("give either a prompt or --input FILE")
    if prompt == "" and not has_media:
        raise InputError("the prompt is empty")
    return read_prompts(prompt_file) if prompt_file else [Line("", {"prompt": prompt})]


def _check_output(output: Path | None, resume: bool, overwrite: bool, inputs: list[str | Path]) -> None:
    """Refuse an output that cannot be written, or whose content would be lost unasked."""
    if resume and overwrite:
        raise InputError("give --resume or --overwrite, not both")
    if not output:
        if resume or overwrite:
            raise InputError("--resume and --overwrite need --output FILE")
        return
    check_writable(output)
    check_not_an_input(output, inputs)
    if not (resume or overwrite):
        check_unused(output)


def _parse_params(text: str) -> dict[str, Any]:
    """Return the JSON object of `--sampling-params`."""
    try:
        params = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--sampling-params is not JSON: {error}") from None
    if not isinstance(params, dict):
        raise InputError("--sampling-params must be a JSON object")
    return params


def _make_prompts(
    lines: list[Line], params: dict[str, Any], chat: bool, has_media: bool, shared_arguments: dict[str, Any]
) -> list["Arguments"]:
    """Return the engine's arguments for each line. With `chat`, a text becomes a user's message."""
    from tritium.engine.frontend.arguments import Arguments

    prompts = []
    for index, line in enumerate(lines):
        source = line.source
        if chat and "prompt" in source and (source["prompt"] or has_media):
            source = {"messages": [{"role": "user", "content": source["prompt"]}]}
        line_params = params if line.max_new_tokens is None else params | {"max_new_tokens": line.max_new_tokens}
        prompts.append(Arguments(sampling_params=line_params, rid=str(index), **source, **shared_arguments))
    return prompts


def _expected_results(call: "Call", lines: list[Line]) -> list[ExpectedResult]:
    """Describe each result by its index. A line has `n` results in a row."""
    samples_per_line = len(call.requests) // len(lines)
    return [
        ExpectedResult(request.request_id, request.prompt_tokens, lines[index // samples_per_line].extras)
        for index, request in enumerate(call.requests)
    ]


@contextmanager
def _open_destination(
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
def _abort_on_signals(call: "Call") -> Iterator[list[int]]:
    """Abort the call when a signal comes during the block, and give the list of the signals that have come.

    Nothing is raised, so an interrupt cannot fall between a result and its line.
    """
    interrupts: list[int] = []

    def abort(number: int, frame: object) -> None:
        interrupts.append(number)
        call.abandon()

    previous_handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup, for one, ignores SIGHUP, and it stays ignored
            previous_handlers[number] = signal.signal(number, abort)
    try:
        yield interrupts
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _stream_text(call: "Call") -> "MetaInfo":
    """Print the text of a call's only request as it grows, and return its last `meta_info`."""
    num_printed = 0
    for result in call.outputs():
        print(result["text"][num_printed:], end="", flush=True)
        num_printed = len(result["text"])
    print()
    return result["meta_info"]


def _write_results(
    call: "Call", file: TextIO, interrupts: list[int], expected: list[ExpectedResult], saved: set[int]
) -> list["MetaInfo"]:
    """Write each result once those before it are written, and return the `meta_info` of each.

    After an interrupt, the results that it cut short are left out.
    """
    unwritten = deque(index for index in range(len(expected)) if index not in saved)
    early: dict[int, Output] = {}  # results that wait for an earlier one
    written: list[MetaInfo] = []
    if not unwritten:
        return written

    def write(result: "Output") -> None:
        """Write a result's line, unless an interrupt aborted its request."""
        reason = result["meta_info"]["finish_reason"] or {}
        if interrupts and reason["type"] == "abort":
            return
        print(format_result(result, expected[result["index"]].extras), file=file, flush=True)
        written.append(result["meta_info"])

    with progress_bar("generating", len(unwritten)) as advance:
        try:
            for result in call.outputs():
                early[result["index"]] = result
                while unwritten and unwritten[0] in early:
                    write(early.pop(unwritten.popleft()))
                advance(1)
        finally:
            for index in sorted(early):  # some are left only after a failure
                write(early[index])
    return written


def _report_endings(finished: list["MetaInfo"], streamed: bool) -> int:
    """Say if requests failed or a streamed answer was cut, and return the exit status."""
    reasons = [meta_info["finish_reason"] or {} for meta_info in finished]
    failures = [reason["message"] for reason in reasons if reason["type"] == "abort"]
    if failures:
        log(f"error: {len(failures)} of {len(finished)} requests failed: {failures[0]}")
        return 1
    if streamed and reasons[0]["type"] == "length":
        log("(the answer was cut at --max-new-tokens or the end of the context)")
    return 0
