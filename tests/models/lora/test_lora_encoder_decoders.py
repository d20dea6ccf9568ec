"""Adapters on the encoder, cross-attention and the decoder of T5 and Whisper equal PEFT."""

import pytest
import torch

from support import TOLERANCE, Bench, fixed, prompt_of
from support.lora import adapted, save_adapter
from support.media import RATE, network, processor, sound
from support.ranks import ranked
from tritium.engine.frontend.arguments import Arguments

T5 = "T5ForConditionalGeneration"
WHISPER = "WhisperForConditionalGeneration"


def assert_peft(base, kind, folder, encoder_inputs, prompt, result):
    """The result's logprobs are PEFT's and not the base model's; or with no folder, they are."""
    output = result["output_ids"]

    def logprobs(model):
        logits = model(**encoder_inputs, decoder_input_ids=torch.tensor([prompt + output]), use_cache=False).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(output)), output]

    plain = logprobs(network(base))
    expected = logprobs(adapted(base, folder, kind)) if folder else plain
    actual = torch.tensor([logprob for logprob, *_ in result["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)
    assert output and (not folder or (expected - plain).abs().max() > 100 * TOLERANCE)


@pytest.fixture(scope="module")
def t5_folders(tiny_family, tmp_path_factory):
    targets = {"all": "all-linear", "encoder": r"encoder\..*\.(q|v|wo)", "cross": r".*EncDecAttention\.[kv]"}
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), tiny_family("T5"), len(name), T5, target_modules=modules)
        for name, modules in targets.items()
    }


def assert_t5(base, folders, prompt, names, results):
    start = [network(base).generation_config.decoder_start_token_id]
    for name, result in zip(names, results, strict=True):
        assert_peft(base, T5, folders.get(name), {"input_ids": torch.tensor([prompt])}, start, result)


@pytest.mark.parametrize("options", [{}, {"record": True}], ids=str)
def test_one_prompt_of_t5_is_encoded_and_cached_once_for_each_adapter(tiny_family, t5_folders, options):
    base = tiny_family("T5")
    prompt = prompt_of(21)
    names = [None, *t5_folders, "all", None]
    bench = Bench(base, lora_paths=t5_folders, max_loras_per_batch=2, **options)
    jobs = [bench.submit(prompt, fixed(5), lora_path=name) for name in names]
    bench.finish()
    assert_t5(base, t5_folders, prompt, names, [bench.results[job] for job in jobs])
    assert bench.core.stats()["encoder_runs"] == len(set(names))


@pytest.mark.slow
def test_t5_over_tensor_ranks(tiny_family, t5_folders):
    base = tiny_family("T5")
    prompt = prompt_of(21)
    names = [*t5_folders, None]
    with ranked(base, lora_paths=t5_folders, tp_size=2) as engine:
        results = engine.generate(None, fixed(4), input_ids=[prompt] * 4, lora_path=names, return_logprob=True)
    assert_t5(base, t5_folders, prompt, names, results)


def test_every_request_of_a_transcription_has_the_adapter(tiny_family, tmp_path):
    base = tiny_family("Whisper")
    folders = {
        "usual": save_adapter(tmp_path / "usual", base, 0, WHISPER, target_modules=["q_proj", "v_proj"]),
        "others": save_adapter(tmp_path / "others", base, 1, WHISPER, target_modules=["k_proj", "out_proj", "fc1"]),
    }
    bench = Bench(base, lora_paths=folders)
    samples = sound(0)
    forced = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    jobs = {}
    for name in (*folders, None):
        arguments = Arguments(forced, fixed(5), return_logprob=True, audio_data=samples, lora_path=name)
        (job,) = bench.input_processor.jobs(arguments, stream=False)
        jobs[name] = bench.start(job)
    bench.finish()

    features = processor(base).feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")["input_features"]
    prompt = processor(base).tokenizer(forced, add_special_tokens=False)["input_ids"]
    for name, job in jobs.items():
        assert_peft(base, WHISPER, folders.get(name), {"input_features": features}, prompt, bench.results[job])
