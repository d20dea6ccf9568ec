"""OpenAI's `/v1/audio/transcriptions`, whose body is a form with a file."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse

from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.output_processor import Progress
from tritium.errors import InputError
from tritium.server.service import ServiceDep, check_not_aborted
from tritium.server.wire import StrictJsonRoute, event_stream, json_response

router = APIRouter(route_class=StrictJsonRoute)
# Form fields that would change a transcription, with the value at which they do not.
_UNSUPPORTED = {
    "timestamp_granularities[]": "segment",
    "include[]": "",
    "known_speaker_names[]": "",
    "to_language": "",
    "lora_path": "",
}


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    service: ServiceDep,
    http_request: Request,
    file: UploadFile,
    language: Annotated[str, Form()] = "",
    prompt: Annotated[str, Form()] = "",
    response_format: Annotated[Literal["json", "text"], Form()] = "json",
    temperature: Annotated[float, Form()] = 0,
    stream: Annotated[bool, Form()] = False,
    model: Annotated[str, Form()] = "",
    cache_salt: Annotated[str | None, Form()] = None,
    seed: Annotated[int | None, Form()] = None,
) -> Response:
    """Transcribe an audio file."""
    if not service.model_info.transcribes:
        raise InputError(f"{service.name} is not a transcription model")
    form = await http_request.form()
    for name, value in form.items():
        if name in _UNSUPPORTED and value != _UNSUPPORTED[name]:
            raise InputError(f"{name} is not supported")

    arguments = Arguments(
        prompt=prompt,
        sampling_params={"language": language or None, "temperature": temperature, "seed": seed},
        audio_data=await file.read(),
        cache_salt=cache_salt,
        lora_path=service.adapter_for(model),
    )
    events = _events(await service.start([arguments], stream))
    if stream:
        return event_stream("/v1", events)
    all_events = [event async for event in events]
    text = all_events[-1]["text"]
    if response_format == "text":
        return PlainTextResponse(text + "\n")
    return json_response({"text": text})


async def _events(news: AsyncIterator[Progress]) -> AsyncIterator[dict[str, Any]]:
    """Yield an event for each new piece of text, and then a final one with the whole text."""
    text = ""
    async for progress in news:
        new_text = progress.text.strip()[len(text) :]
        if new_text:
            text += new_text
            yield {"type": "transcript.text.delta", "delta": new_text}
    check_not_aborted(progress.output())
    yield {"type": "transcript.text.done", "text": text}
