"""Media through the public interface: inputs, the caches, the encoder's stage, and errors."""

import asyncio
import base64
import threading

import numpy as np
import pytest
import torch

import tritium
from support import Bench
from support.media import RATE, SPECIAL_BANNED, assert_matches, marks, picture, plain, processed, sound, video_file
from tritium.cli.main import run
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.prompt import media as media_loader
from tritium.media.audio import split_at_pauses

IMAGE, VIDEO = marks("Qwen2_5_VL").values()
FRAMES = [picture(seed, 32, 32) for seed in range(4)]


@pytest.fixture(scope="module")
def seeing(tiny_family):
    with tritium.Engine(
        tiny_family("Qwen2_5_VL"), device="cpu", page_size=4, context_length=400, logprobs_mode="raw"
    ) as engine:
        yield engine


def ask(engine, content, **arguments):
    return engine.chat([{"role": "user", "content": content}], plain(6), return_logprob=True, **arguments)


def runs(engine):
    return engine.stats()["encoder_runs"]


def test_every_way_to_give_a_picture_is_the_same_picture(seeing, tiny_family, tmp_path):
    seeing.flush_cache()
    image, question, before = picture(0), {"type": "text", "text": "Why?"}, runs(seeing)
    image.save(path := tmp_path / "a.png")
    url, text = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}", f"<|turn|>{IMAGE}Why?<|turn|>"
    inputs, scored = processed(tiny_family("Qwen2_5_VL"), text, [image]), {"return_logprob": True, "image_data": image}
    results = [
        ask(seeing, [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, question]),
        ask(seeing, [{"type": "image", "image": np.asarray(image), "text": None}, question]),
        ask(seeing, [{"type": "image", "path": path}, question]),
        ask(seeing, [{"type": "image"}, question], image_data=[path.read_bytes()]),
        ask(seeing, "Why?", image_data=str(path)),
        ask(seeing, f"{IMAGE}Why?", image_data=image),
        seeing.generate(None, plain(6), input_ids=inputs["input_ids"][0], **scored),
        seeing.generate(None, plain(6), input_ids=seeing.input_processor.tokenizer.encode(text), **scored),
        *seeing.generate([text, text], plain(6) | {"n": 2}, **scored),
        asyncio.run(seeing.async_generate(text, plain(6), **scored)),
    ]
    for result in results:
        assert_matches(tiny_family("Qwen2_5_VL"), inputs, result, SPECIAL_BANNED)
    assert runs(seeing) == before + 1


def test_a_message_is_text_but_for_the_placeholders_of_its_media(seeing):
    def special_tokens(content, **arguments):
        scored = ask(seeing, content, logprob_start_len=0, **arguments)["meta_info"]["input_token_logprobs"]
        return [token for _, token, _ in scored if token in seeing.input_processor.special_ids.values()]

    expected = special_tokens("Why?", image_data=picture(0))
    assert special_tokens(f"{IMAGE}<|turn|>", image_data=picture(0)) == expected
    assert special_tokens(f"<|turn|>{VIDEO}", image_data=picture(0)) == expected
    assert special_tokens(IMAGE) == special_tokens("Why?")


def test_pictures_one_pixel_apart_share_nothing_and_a_salt_keeps_features_apart(seeing):
    seeing.flush_cache()
    other, before = picture(0), runs(seeing)
    other.putpixel((49, 33), tuple(value ^ 1 for value in other.getpixel((49, 33))))
    results = [ask(seeing, "Why?", image_data=each) for each in (picture(0), other, picture(0))]
    results.append(ask(seeing, "Why?", image_data=picture(0), cache_salt="a"))
    assert [each["meta_info"]["cached_tokens"] for each in results] == [0, 0, 28, 0]
    assert runs(seeing) == before + 3 and seeing.stats()["encoder_cache_bytes"]
    assert seeing.flush_cache() and not seeing.stats()["encoder_cache_bytes"]


def test_a_list_of_prompts_takes_a_list_of_media(seeing):
    prompts = [f"{IMAGE}{VIDEO}{IMAGE}", "text", f"{VIDEO}a"]
    images, videos = [[picture(1), picture(2)], None, []], [FRAMES, None, [video_file(FRAMES, 2)]]
    together = seeing.generate(prompts, plain(5), image_data=images, video_data=videos)
    for prompt, image, video, result in zip(prompts, images, videos, together, strict=True):
        seeing.flush_cache()
        assert (
            seeing.generate(prompt, plain(5), image_data=image, video_data=video)["output_ids"] == result["output_ids"]
        )


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("a", {"image_data": FRAMES[0]}, "0 <.image_pad.> placeholders for 1 image item;"),
        (IMAGE, {}, "1 <.image_pad.> placeholder for 0 image items"),
        (IMAGE * 2, {"image_data": FRAMES[0]}, "2 <.image_pad.> placeholders for 1 image"),
        (IMAGE * 2, {"image_data": [FRAMES[0], b"x"]}, "image 1: it is cut short"),
        (["a", "b"], {"image_data": FRAMES[:3]}, "image_data has 3 entries for 2 prompts"),
        ("a", {"audio_data": sound(0)}, "got audio, but this model takes image and video"),
        (IMAGE, {"image_data": picture(0, 900, 2)}, "aspect ratio"),
        (IMAGE * 30, {"image_data": FRAMES[:1] * 30}, "fill the 400 tokens"),
        (VIDEO, {"video_data": FRAMES * 20}, "make 640 tokens, and 400 fit"),
        (VIDEO, {"video_data": {"video": FRAMES, "fps": 0.01}}, "positions reach"),
        (None, {"input_embeds": torch.zeros(2, 512), "image_data": FRAMES[0]}, "cannot go with media"),
        (None, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "1 image parts name no source"),
        (None, {"messages": [{"role": "user", "content": [{"type": "imag"}]}]}, "did you mean 'image'"),
    ],
)
def test_bad_requests(seeing, prompt, arguments, message):
    with pytest.raises(tritium.InputError, match=message):
        seeing.generate(prompt, **arguments)


def test_what_other_models_refuse(engine, tiny_family):
    with pytest.raises(tritium.InputError, match="LlamaForCausalLM takes only text"):
        engine.generate("a", image_data=FRAMES[0])
    for family, arguments, message in (
        ("Qwen2Audio", {"prompt": "<|AUDIO|>", "audio_data": sound(0, 1.5)}, "hears at most 1;"),
        ("Whisper", {"prompt": "a"}, "one audio clip"),
        ("Whisper", {"audio_data": sound(0), "sampling_params": {"language": "germn"}}, "did you mean 'german'"),
        ("T5", {"prompt": "a" * 5000}, "encoder takes 1 to 4096"),
    ):
        with tritium.Engine(tiny_family(family), device="cpu") as other, pytest.raises(ValueError, match=message):
            other.generate(**arguments)
    with tritium.Engine(tiny_family("Qwen2VL"), context_length=20, allow_auto_truncate=True, device="cpu") as other:
        assert other.generate(IMAGE + "a" * 30, plain(1), image_data=FRAMES[0])["meta_info"]["prompt_tokens"] == 19
        with pytest.raises(ValueError, match="lose part of its media"):
            other.generate("a" * 9 + IMAGE, plain(1), image_data=FRAMES[0])


def submit(bench, count, *seeds):
    arguments = Arguments(
        "<image>" * len(seeds) + "Why?", plain(count), image_data=list(map(picture, seeds)), return_logprob=True
    )
    return bench.start(*bench.input_processor.jobs(arguments, stream=False))


def test_other_requests_run_while_a_picture_is_loaded_and_between_its_tiles(tiny_family):
    bench, gate = Bench(tiny_family("Idefics3"), chunked_prefill_size=64), threading.Event()
    (item,), calls = (job := submit(bench, 2, 0)).request.media, []
    load, encode = item.load, bench.core.runner.model.encode
    item.load = lambda: gate.wait(60) and load()
    bench.core.runner.model.encode = lambda **inputs: calls.append(bench.core.steps) or encode(**inputs)
    text = submit(bench, 3)
    while text not in bench.results:
        bench.step()
    assert not calls and bench.core.stats()["waiting_requests"] == 1
    submit(bench, 40)
    gate.set()
    bench.encoders.loads[job.request].copy().popitem()[1].result()
    bench.finish()
    assert len(calls) == 5 and len(set(calls)) >= 3 and job in bench.results


def test_the_caches_are_bounded_and_what_they_drop_is_made_again(tiny_family, monkeypatch):
    monkeypatch.setattr(media_loader, "_CACHE_BYTES", 1)
    path = tiny_family("Idefics3")
    bench, seeds = Bench(path, disable_radix_cache=True), [(0,), (1,), (2,), (3, 4, 5), (0,), (1,)]
    stage = bench.encoders
    stage.capacity = 2 * 80 * stage.token_bytes  # two pictures
    jobs = [submit(bench, 9, *each) for each in seeds]
    while not bench.core.idle:
        bench.step()
        assert stage.bytes <= stage.capacity or jobs[3].request in bench.core.jobs
        assert stage.bytes == sum(entry.features.nbytes for entry in stage.cache.values()) <= 1.5 * stage.capacity
    for own, job in zip(seeds, jobs, strict=True):
        inputs = processed(path, "<image>" * len(own) + "Why?", list(map(picture, own)))
        assert_matches(path, inputs, bench.results[job], SPECIAL_BANNED)
    assert stage.runs == 8 and len(bench.input_processor.reader.media_loader.cache.entries) == 1


def test_an_abort_or_a_failure_in_the_stage_touches_no_other_request(tiny_family):
    bench = Bench(path := tiny_family("Idefics3"), chunked_prefill_size=64)
    aborted, failing, twin = submit(bench, 3, 0), submit(bench, 3, 1), submit(bench, 3, 0)
    failing.request.media[0].load = lambda: 1 / 0
    while not bench.encoders.runs:
        bench.step()
    bench.core.abort([aborted], "test")
    bench.finish()
    assert "division by zero" in bench.results[failing]["meta_info"]["finish_reason"]["message"]
    assert_matches(path, processed(path, "<image>Why?", [picture(0)]), bench.results[twin], SPECIAL_BANNED)
    assert len(bench.encoders.cache) == 1 and not bench.encoders.loads


def test_the_command_takes_media(seeing, tiny_family, tmp_path, capsys):
    picture(0).save(image := tmp_path / "a.webp")
    (video := tmp_path / "a.mp4").write_bytes(video_file(FRAMES, 2))
    flags = ["generate", "--model", tiny_family("Qwen2_5_VL"), "--device", "cpu", "--max-new-tokens", "9", "Why?"]
    assert run([*flags, "--image", str(image), "--video", str(video)]) == 0
    expected = seeing.generate(
        f"<|turn|>{IMAGE}{VIDEO}Why?<|turn|>", {"max_new_tokens": 9}, image_data=image, video_data=video
    )
    assert capsys.readouterr().out == expected["text"] + "\n"
    assert run([*flags, "--image", str(video)]) == 2
    assert "the image: it is cut short, or not an image" in capsys.readouterr().err


def test_whisper_hears_faint_speech_after_a_bang_but_not_faint_noise(tiny_family):
    noise = np.random.default_rng(0).uniform(-1e-3, 1e-3, 3 * RATE).astype(np.float32)
    syllables = np.sin(np.arange(len(noise), dtype=np.float32) * 4 * np.pi / RATE) ** 2
    bang = np.array([1, -1], np.float32)
    with tritium.Engine(tiny_family("Whisper"), device="cpu", context_length=16) as engine:
        engine.generate(audio_data=np.concatenate([bang, noise]))
        assert engine.stats()["encoder_runs"] == 1
        speech = np.concatenate([bang, noise * syllables])
        engine.generate(audio_data=speech)
        assert engine.stats()["encoder_runs"] == 1 + len(split_at_pauses(speech, RATE, RATE))


def test_whisper_skips_silent_windows_and_refuses_to_embed(tiny_family):
    with tritium.Engine(tiny_family("Whisper"), device="cpu", context_length=16) as engine:
        with pytest.raises(tritium.InputError, match="gives no embeddings"):
            engine.encode("a")
        engine.generate(audio_data=np.concatenate([sound(0, 0.5), np.zeros(3 * RATE, np.float32)]))
        assert engine.stats()["encoder_runs"] == 1
