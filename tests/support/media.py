"""Tiny checkpoints with encoders and processors, media for them, and what transformers makes of both."""

import inspect
import io
import json
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from support import EOS, TOLERANCE, byte_tokenizer
from tritium.engine.frontend.arguments import Arguments
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.processors import load_without_video_processor
from tritium.models.tiny import tiny_network
from tritium.perf.verify.media import shrink_tower

QWEN = ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"]
# These take Qwen3-VL's processor. Only the first is in the lists of families that tests go through.
LIKE_QWEN3_VL = ["Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen4", "Qwen4Moe", "Qwen4Exp"]
_ALL_QWEN = [*QWEN, *LIKE_QWEN3_VL]
SEEING = [*QWEN, "Idefics3", "SmolVLM", "Gemma3"]
RATE = 16000
WHISPER_BANNED = [*range(128), *range(256, 384)], [*range(257, 384)]
_MARKS = {
    "Qwen": {
        "image": "<|vision_start|><|image_pad|><|vision_end|>",
        "video": "<|vision_start|><|video_pad|><|vision_end|>",
    },
    "Gemma3": {"image": "<start_of_image>"},
    "Idefics3": {"image": "<image>"},
    "SmolVLM": {"image": "<image>"},
    "Qwen2Audio": {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
}
_SPECIAL = "<|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|> <start_of_image> <end_of_image> <soft> <image> "
_SPECIAL += "<fake_token_around_image> <end_of_utterance> <global-img> <|AUDIO|> <|audio_bos|> <|audio_eos|> "
_SPECIAL += "<|startoftranscript|> <|en|> <|de|> <|transcribe|> <|translate|> <|notimestamps|> <|startofprev|> "
_SPECIAL += " ".join(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))


def marks(family):
    return _MARKS["Qwen" if family in _ALL_QWEN else family]


def save_family(folder, family, **changes):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(_SPECIAL.split(), special_tokens=True)
    token = tokenizer.convert_tokens_to_ids
    architecture = f"{family}ForConditionalGeneration"
    kind = getattr(transformers, architecture).config_class
    kind(architectures=[architecture], **changes).save_pretrained(folder)
    image_token = "<|image_pad|>" if family in _ALL_QWEN else "<soft>" if family == "Gemma3" else "<image>"
    ids = {
        "image": image_token,
        "video": "<|video_pad|>",
        "audio": "<|AUDIO|>",
        "decoder_start": "<|startoftranscript|>",
    }

    def adjust(settings):
        shrink_tower(settings)
        for name, text in ids.items():
            settings |= {key: token(text) for key in (f"{name}_token_id", f"{name}_token_index") if key in settings}
        settings |= {"max_source_positions": 50} if family == "Whisper" else {}
        settings.get("audio_config", {})["max_source_positions"] = 50

    checkpoint = Checkpoint(str(folder))
    config, network = tiny_network(checkpoint, checkpoint.config(), "whole", adjust)
    network.save_pretrained(folder)
    generation = {"eos_token_id": EOS, "decoder_start_token_id": token("<|startoftranscript|>")}
    files = {"generation_config.json": generation}
    if family in _ALL_QWEN:
        sizes = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}}
        files["preprocessor_config.json"] = {"image_processor_type": "Qwen2VLImageProcessor", **sizes}
        video = {"shortest_edge": 16 * 16, "longest_edge": 32 * 32 * (6 if family in LIKE_QWEN3_VL else 1)}
        files["video_preprocessor_config.json"] = {
            "patch_size": 4,
            "size": video,
            "image_mean": [0.4] * 3,
            "image_std": [0.3] * 3,
        }
    elif family == "Gemma3":
        files["preprocessor_config.json"] = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        }
        files["processor_config.json"] = {"image_seq_length": 16}
    elif family in SEEING:
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        files["preprocessor_config.json"] = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
        files["processor_config.json"] = {"image_seq_len": 16}
    elif family != "T5":
        mels = getattr(config, "audio_config", config).num_mel_bins
        files["preprocessor_config.json"] = {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "chunk_length": 1,
            "feature_size": mels,
        }
    if family == "Whisper":
        generation |= {"lang_to_id": {name: token(name) for name in ("<|en|>", "<|de|>")}, "is_multilingual": True}
        generation |= {"task_to_id": {name: token(f"<|{name}|>") for name in ("transcribe", "translate")}}
        generation |= {
            "no_timestamps_token_id": token("<|notimestamps|>"),
            "prev_sot_token_id": token("<|startofprev|>"),
        }
        generation |= {"suppress_tokens": list(range(257, 384)), "begin_suppress_tokens": [*range(128), EOS]}
    if family in (*SEEING, "Qwen2Audio"):
        parts = "".join(f"{{% elif p.type == '{name}' %}}{mark}" for name, mark in marks(family).items())
        tokenizer.chat_template = (
            "{% for m in messages %}<|turn|>{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
            f"{parts}{{% endif %}}{{% endfor %}}{{% endfor %}}<|turn|>"
        )
    tokenizer.save_pretrained(folder)
    if family == "Gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
        stored = json.loads(Path(folder, "tokenizer_config.json").read_text())
        files["tokenizer_config.json"] = stored | {"extra_special_tokens": named}
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)


def picture(seed, width=50, height=34):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def sound(seed, seconds=0.7):
    time, rng = np.arange(int(seconds * RATE)) / RATE, np.random.default_rng(seed)
    tones = sum(np.sin(2 * np.pi * pitch * time) * np.sin(pitch * time / 40) for pitch in rng.uniform(100, 3000, 4))
    return (tones / 5).astype(np.float32)


def video_file(frames, fps, format="mp4", codec="libx264", rotation=0, **options):
    import av  # bare GPU images lack it, and files with GPU tests import this one

    with av.open(data := io.BytesIO(), "w", format, options=options) as file:
        stream = file.add_stream(codec, Fraction(fps))
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = {"png": "rgb24", "gif": "rgb8"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            file.mux(stream.encode(frame))
    return data.getvalue()


def sound_file(channels, rate, format, codec):
    import av

    with av.open(data := io.BytesIO(), "w", format) as file:
        layout = "mono" if len(channels) == 1 else "stereo"
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


@cache
def network(path):
    architecture = json.loads(Path(Checkpoint(path).folder, "config.json").read_text())["architectures"][0]
    settings = {"dtype": torch.float32, "attn_implementation": "eager" if Path(path).is_dir() else None}
    return getattr(transformers, architecture).from_pretrained(path, **settings).eval().requires_grad_(False)


@cache
def processor(path):
    name = type(network(path)).__name__.removesuffix("ForConditionalGeneration").replace("SmolVLM", "Idefics3")
    name = "Qwen3VL" if name in LIKE_QWEN3_VL else name
    kind = getattr(transformers, f"{name}Processor")
    is_hidden = name == "Idefics3" and hasattr(transformers.Idefics3ImageProcessorPil, "is_dummy")  # in release 5.17
    needs_torchvision = name in QWEN or is_hidden
    return load_without_video_processor(kind, Checkpoint(path)) if needs_torchvision else kind.from_pretrained(path)


def skip_without_a_reference_for_video(family):
    """Before Qwen3-VL, transformers 5.17 truncates a video's times, and goes on from a position inside a long one."""
    source = inspect.getsource(getattr(transformers, f"{family}Model"))
    if family not in LIKE_QWEN3_VL and "current_pos += max(grid_thw[1], grid_thw[2])" in source:
        pytest.skip("this release of transformers has wrong positions for a video")


def processed(path, text, images=None, audio=None):
    given = {"images": [images]} if images else {"audio": audio, "sampling_rate": RATE} if audio else {}
    return dict(processor(path)(text=[text], return_tensors="pt", **given))


def assert_matches(path, inputs, result, banned=()):
    """The result's tokens are transformers' greedy ones after these inputs, with its logprobs."""
    inputs, output = {name: each for name, each in inputs.items() if name != "attention_mask"}, result["output_ids"]
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    length, meta = inputs[name].shape[1], result["meta_info"]
    inputs[name] = torch.cat([inputs[name], torch.tensor([output], dtype=torch.long)], 1)
    for types in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[types] = torch.nn.functional.pad(inputs[types], (0, len(output)))
    expected = network(path)(**inputs, use_cache=False).logits[0, length - 1 : -1].log_softmax(-1)
    assert name == "decoder_input_ids" or meta["prompt_tokens"] == length
    assert [token for _, token, _ in meta["output_token_logprobs"]] == output
    tolerance = TOLERANCE if Path(path).is_dir() else 1e-3
    for position, (logprob, token, _) in enumerate(meta["output_token_logprobs"]):
        assert abs(logprob - expected[position, token]) < tolerance, f"position {position}"
        expected[position, banned[min(position, 1)] if banned else []] = -torch.inf
        assert expected[position, token] > expected[position].max() - tolerance, f"position {position}"


def whisper_inputs(path, samples, prompt=None):
    model, own = network(path), processor(path)
    features = own.feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")["input_features"]
    language = own.tokenizer.decode(model.detect_language(features, num_segment_frames=features.shape[-1]))
    prompt = prompt or f"<|startoftranscript|>{language}<|transcribe|><|notimestamps|>"
    ids = own.tokenizer(prompt, add_special_tokens=False, return_tensors="pt")["input_ids"]
    return {"input_features": features, "decoder_input_ids": ids}


def plain(count):
    """Greedy, and never a token that transformers would take for part of an item."""
    bans = dict.fromkeys(range(257, 384), -np.inf)
    return {"max_new_tokens": count, "ignore_eos": True, "temperature": 0, "logit_bias": bans}


SPECIAL_BANNED = ([*range(257, 384)],) * 2


def video_inputs(path, family, frames, indices, fps, total, size):
    """What transformers' video processors give, which cannot be imported without torchvision."""
    resized = np.stack([frames[i].resize(size, Image.Resampling.BICUBIC) for i in indices])
    pixels, (columns, rows), steps = (torch.tensor(resized) / 255 - 0.4) / 0.3, np.array(size) // 8, len(indices) // 2
    patches = pixels.view(steps, 2, rows, 2, 4, columns, 2, 4, 3).permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 96)
    frame = "<|video_pad|>" * (rows * columns)
    text = f"<|vision_start|>{frame * steps}<|vision_end|>"
    if family in LIKE_QWEN3_VL:
        times = np.reshape(indices, (-1, 2)).mean(1) / fps
        text = "".join(f"<{time:.1f} seconds><|vision_start|>{frame}<|vision_end|>" for time in times)
    ids = processor(path).tokenizer(f"See {text} Why?", return_tensors="pt")["input_ids"]
    inputs = {"input_ids": ids, "mm_token_type_ids": 2 * (ids == network(path).config.video_token_id)}
    inputs |= {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([[steps, 2 * rows, 2 * columns]])}
    seconds = torch.tensor([2 / (len(set(indices)) / total * fps)])
    return inputs | ({"second_per_grid_ts": seconds} if family == "Qwen2_5_VL" else {})


def submit(bench, prompt, params, **arguments):
    (job,) = bench.input_processor.jobs(Arguments(prompt, params, return_logprob=True, **arguments), stream=False)
    return bench.start(job)
