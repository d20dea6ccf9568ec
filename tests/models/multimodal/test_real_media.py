"""Real checkpoints with encoders, against transformers' own `generate`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import tritium
from support.media import RATE, assert_matches, network, processed, processor
from tritium.cli.main import run
from tritium.media.audio import decode_audio

pytestmark = pytest.mark.hub
SMOLVLM, WHISPER, T5 = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny", "google-t5/t5-small"
# Synthetic speech, made with eSpeak NG.
ENGLISH, GERMAN = (Path(__file__).with_name(f"speech_{language}.opus") for language in ("en", "de"))


@pytest.fixture(autouse=True)
def forget_models():
    yield
    network.cache_clear()


@pytest.mark.slow
def test_smolvlm():
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).ellipse((300, 10, 480, 190), fill="red")
    with tritium.Engine(SMOLVLM, device="cpu") as engine:
        results = [
            engine.chat(
                [{"role": "user", "content": text}], {"max_new_tokens": 12}, image_data=image, return_logprob=True
            )
            for text in ("What is this?", "Which colour is the circle?")
        ]
        assert engine.stats()["encoder_runs"] == 1 and results[1]["meta_info"]["cached_tokens"] >= 5 * 64
    text = "<|im_start|>User:<image>Which colour is the circle?<end_of_utterance>\nAssistant:"
    assert_matches(SMOLVLM, processed(SMOLVLM, text, [image]), results[1])
    assert "red" in results[1]["text"].lower()


@pytest.mark.slow
def test_whisper(capsys):
    english, german = (decode_audio(path.read_bytes(), RATE) for path in (ENGLISH, GERMAN))
    cases = [(english, {}), (german, {}), (german, {"language": "de", "task": "translate"})]
    with tritium.Engine(WHISPER, device="cpu") as engine:
        params = [own | {"max_new_tokens": 30} for _, own in cases]
        results = engine.generate(None, params, audio_data=[samples for samples, _ in cases])
        long = engine.generate(audio_data=np.tile(np.pad(english, (0, RATE)), 8))
    for (samples, own), result in zip(cases, results, strict=True):
        features = processor(WHISPER)(samples, sampling_rate=RATE, return_tensors="pt")["input_features"]
        expected = network(WHISPER).generate(features, max_new_tokens=30, **own)[0]
        assert result["text"] == processor(WHISPER).decode(expected, skip_special_tokens=True)
    assert "Guten Morgen" in results[1]["text"] and long["text"].count("in the morning") == 8
    assert run(["generate", "--model", WHISPER, "--device", "cpu", "--audio", str(ENGLISH)]) == 0
    assert capsys.readouterr().out == results[0]["text"] + "\n"


def test_t5():
    prompts = ["translate English to German: The house is wonderful.", "summarize: " + "The river rose all night. " * 9]
    with tritium.Engine(T5, device="cpu") as engine:
        results = engine.generate(prompts, {"max_new_tokens": 20}, return_logprob=True)
        for prompt, result in zip(prompts, results, strict=True):
            ids = torch.tensor([engine.input_processor.tokenizer.encode(prompt)])
            assert_matches(T5, {"input_ids": ids, "decoder_input_ids": torch.tensor([[0]])}, result)
    assert results[0]["text"] == "Das Haus ist wunderbar."


@pytest.mark.sweep(sample=1)
@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLVLM, WHISPER, T5])
def test_verify_with_the_real_weights(name):
    assert run(["verify", name, "--device", "cpu"]) == 0
