"""Each family with an encoder gives transformers' answers, across every boundary of the engine."""

import numpy as np
import pytest
import torch

import tritium
from support import Bench, fixed, prompt_of
from support.media import (
    QWEN,
    RATE,
    SEEING,
    SPECIAL_BANNED,
    WHISPER_BANNED,
    assert_matches,
    marks,
    network,
    picture,
    plain,
    processed,
    save_family,
    skip_without_a_reference_for_video,
    sound,
    submit,
    video_file,
    video_inputs,
    whisper_inputs,
)  # fmt: skip
from support.torch_layers import trace_only
from tritium.media.audio import split_at_pauses


def run_roughly(bench, jobs):
    """Retracts the newest request now and then, and once all of them."""
    for step in range(3000):
        if bench.core.idle:
            return [bench.results[job] for job in jobs]
        bench.step()
        if step % 5 == 4 and bench.scheduler.retractions < 6:
            with torch.inference_mode():
                bench.core.drain()
            if bench.scheduler.live.any():
                bench.scheduler.retract()
        if step == 21:
            with torch.inference_mode():
                bench.core.pause("retract")
                bench.core.resume()
    raise AssertionError("the engine makes no progress")


def assert_balanced(bench, **expected):
    stats = bench.core.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"] and stats["retractions"]
    assert {name: stats[name] for name in expected} == expected
    assert not any(entry.users for entry in bench.encoders.cache.values())


@pytest.mark.sweep(sample=6)
@pytest.mark.parametrize("family", [*SEEING, "Qwen2Audio"])
@pytest.mark.parametrize("options", [{"chunked_prefill_size": 7}, {"chunked_prefill_size": 40, "record": True}])
def test_chunks_hits_and_retraction(tiny_family, family, options):
    path, (modality, mark) = tiny_family(family), next(iter(marks(family).items()))
    first, second = (sound(0), sound(1, 0.33)) if modality == "audio" else (picture(0), picture(1, 20, 90))
    prompts = [
        (f"Look: {mark}\nWhat is it?", [first]),
        (f"Look: {mark}\nWhose is it?", [first]),
        (f"Look: {mark}\nWhat is it?", [second]),
        (f"{mark} and {mark}", [second, first]),
        ("Look: no media", []),
    ]
    bench = Bench(path, **options)
    jobs = [submit(bench, text, plain(9), **{f"{modality}_data": items}) for text, items in prompts]
    results = run_roughly(bench, jobs)
    for (text, items), result in zip(prompts, results, strict=True):
        inputs = processed(path, text, **{"audio" if modality == "audio" else "images": items})
        assert_matches(path, inputs, result, SPECIAL_BANNED)
    assert results[1]["meta_info"]["cached_tokens"] >= 20 > 9 > results[2]["meta_info"]["cached_tokens"]
    assert_balanced(bench, encoder_runs=2, compiles_after_start=0)
    assert bench.core.stats()["graph_replays"] or "record" not in options


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3", "T5"])
@pytest.mark.parametrize(
    "options", [{"kernel_backend": "triton"}, {"enable_torch_compile": True, "kernel_backend": "torch"}]
)
@pytest.mark.slow
def test_triton_graphs_and_compiled_layers(tiny_family, family, options, monkeypatch):
    trace_only(monkeypatch, "aot_eager")
    path = tiny_family(family)
    bench = Bench(path, chunked_prefill_size=16, max_running_requests=2, **options)
    if family == "T5":
        jobs = [bench.submit(prompt_of(length), fixed(3)) for length in (5, 9)]
        inputs = [t5_inputs(path, prompt_of(length)) for length in (5, 9)]
    else:
        texts = [f"{start}{marks(family)['image']}?" for start in ("Look:", "")]
        jobs = [submit(bench, text, plain(3), image_data=picture(0)) for text in texts]
        inputs = [processed(path, text, [picture(0)]) for text in texts]
    bench.finish()
    for own, job in zip(inputs, jobs, strict=True):
        assert_matches(path, own, bench.results[job], () if family == "T5" else SPECIAL_BANNED)
    stats = bench.core.stats()
    assert stats["compiles_after_start"] == 0
    if "enable_torch_compile" in options:
        assert stats["compiled_layers"]
    else:
        assert stats["graph_replays"] and stats["kernels"]["scatter_rows"] == "triton"


def test_a_small_pool_still_runs_gemma_s_pictures_past_its_window(tmp_path):
    path = save_family(
        tmp_path, "Gemma3", text_config={"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}
    )
    bench, text = (
        Bench(path, max_total_tokens=32, chunked_prefill_size=3),
        "A long way to <start_of_image><start_of_image>.",
    )
    jobs = [submit(bench, text[i:], plain(5), image_data=[picture(0), picture(1)]) for i in range(3)]
    for i, result in enumerate(run_roughly(bench, jobs)):
        assert_matches(path, processed(path, text[i:], [picture(0), picture(1)]), result, SPECIAL_BANNED)


@pytest.mark.parametrize("family", QWEN)
def test_video_from_a_file_and_from_frames(tiny_family, family):
    skip_without_a_reference_for_video(family)
    path, frames, text = (
        tiny_family(family),
        [picture(i, 48, 32) for i in range(31)],
        f"See {marks(family)['video']} Why?",
    )
    bench = Bench(path, chunked_prefill_size=13)
    given = video_file(frames, 10, "mov", "png"), {"video": frames[:5], "fps": 0.9}
    results = run_roughly(bench, [submit(bench, text, plain(9), video_data=each) for each in given])
    sampled = [0, 6, 12, 18, 24, 30] if family == "Qwen3VL" else [0, 5, 10, 15, 20, 25]
    for result, timing in zip(results, [(sampled, 10, 31), ([0, 1, 2, 3, 4, 4], 0.9, 5)], strict=True):
        assert_matches(path, video_inputs(path, family, frames, *timing, (32, 24)), result, SPECIAL_BANNED)
    assert_balanced(bench, encoder_runs=2)


def t5_inputs(path, ids):
    return {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([[processor_start(path)]])}


def processor_start(path):
    return network(path).generation_config.decoder_start_token_id


@pytest.mark.parametrize("changes", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
def test_t5(tmp_path, changes):
    path, prompts = save_family(tmp_path, "T5", **changes), [prompt_of(30), prompt_of(31), [5], prompt_of(30)]
    bench = Bench(path, chunked_prefill_size=3, record=True)
    results = run_roughly(bench, [bench.submit(ids, fixed(50)) for ids in prompts])
    for ids, result in zip(prompts, results, strict=True):
        assert_matches(path, t5_inputs(path, ids), result)
    assert [(each["meta_info"]["prompt_tokens"], each["meta_info"]["cached_tokens"]) for each in results] == [
        (30, 0), (31, 0), (1, 0), (30, 30),
    ]  # fmt: skip
    assert_balanced(bench, encoder_runs=3)


def test_whisper(tiny_family):
    path, forced = tiny_family("Whisper"), "<|startoftranscript|><|de|><|translate|><|notimestamps|>"
    bench = Bench(path, chunked_prefill_size=3, max_total_tokens=104, record=True)  # room for two sounds
    cases = [
        (sound(0), "", {}, None),
        (sound(1), "", {"language": "German", "task": "translate"}, forced),
        (sound(2), forced, {}, forced),
        (sound(0), "Names", {"language": "de", "task": "translate"}, f"<|startofprev|> Names{forced}"),
    ]
    jobs = [submit(bench, text, fixed(12, **params), audio_data=samples) for samples, text, params, _ in cases]
    for (samples, _, _, prompt), result in zip(cases, run_roughly(bench, jobs), strict=True):
        assert len(result["output_ids"]) == 12
        assert_matches(path, whisper_inputs(path, samples, prompt), result, WHISPER_BANNED)
    assert_balanced(bench, encoder_runs=3)


def test_a_long_sound_is_cut_at_its_pauses_and_transcribed_whole(tiny_family):
    spoken = np.concatenate([np.pad(sound(seed, 0.6) + 0.3, (1600, 1600)) for seed in range(3)])
    pieces = split_at_pauses(spoken, RATE, RATE)
    assert np.array_equal(np.concatenate(pieces), spoken) and not any(each[-800:].any() for each in pieces)
    # Every window stops at once after its first token, or else runs to its limit.
    for params, kept, reason in ({"logit_bias": {256: 50}}, 1, "stop"), ({"max_new_tokens": 4}, 4, "length"):
        with tritium.Engine(tiny_family("Whisper"), device="cpu") as engine:
            params |= {"language": "en"}
            alone = [each["output_ids"][:kept] for each in engine.generate(None, params, audio_data=pieces)]
            *earlier, whole = engine.generate(None, params, audio_data=spoken, return_logprob=True, stream=True)
            assert engine.stats()["encoder_runs"] == 3  # the pieces again, to the sample
        assert whole["output_ids"] == [token for each in alone for token in each] + [256] * (reason == "stop")
        assert [token for _, token, _ in whole["meta_info"]["output_token_logprobs"]] == whole["output_ids"]
        assert whole["meta_info"]["finish_reason"]["type"] == reason and len(earlier) >= 3
        assert all(each["meta_info"]["finish_reason"] is None for each in earlier)
