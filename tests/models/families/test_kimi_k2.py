"""Kimi K2: DeepSeek V3 with a config class and a tokenizer in the checkpoint's own code, which need not run."""

import json
import random
import shutil
from pathlib import Path

import pytest

import tritium
from support import Bench, assert_oracle, fixed, prompt_of
from support.kimi import IDS, NUM_RANKS, TEXT, ranks, save_kimi_tokenizer
from support.latent import save_deepseek
from support.server import serving
from tritium.models.loading.checkpoint import Checkpoint

# Moonshot's pattern, written out.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("deepseek"), vocab_size=NUM_RANKS + 256, eos_token_id=IDS["[EOS]"])


@pytest.fixture(scope="module")
def kimi(deepseek, tmp_path_factory):
    folder = Path(shutil.copytree(deepseek, tmp_path_factory.mktemp("kimi"), dirs_exist_ok=True))
    settings = json.loads((folder / "config.json").read_text())
    for derived in "rope_interleave", "head_dim", "qk_head_dim":
        del settings[derived]
    settings |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (folder / "config.json").write_text(json.dumps(settings))
    for name in "configuration_deepseek.py", "tokenization_kimi.py":
        (folder / name).write_text("raise RuntimeError('the code of the checkpoint ran')")
    save_kimi_tokenizer(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoding():
    tiktoken = pytest.importorskip("tiktoken")
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks(), special_tokens=IDS)


@pytest.mark.parametrize(("model_type", "trusted"), [("kimi_k2", False), ("kimi_k2", True), ("another_name", True)])
def test_a_native_architecture_never_takes_the_checkpoints_older_config_class(deepseek, kimi, model_type, trusted):
    bench = Bench(kimi, trust_remote_code=trusted, json_model_override_args={"model_type": model_type})
    assert_oracle(deepseek, prompt_of(9), bench.run([prompt_of(9)], fixed(3))[0])


def test_the_ids_are_those_of_tiktoken(kimi, encoding):
    tokenizer = Checkpoint(kimi).tokenizer()
    rng = random.Random(0)
    pieces = [TEXT[start : start + length] for start in range(len(TEXT)) for length in (1, 2, 7)]
    texts = [TEXT, *("".join(rng.choices([*pieces, *IDS], k=12)) for _ in range(500))]
    for text in texts:
        ids = tokenizer.encode(text)
        assert ids == encoding.encode(text, allowed_special="all"), text
        assert tokenizer.decode(ids) == text
    assert len(tokenizer) == NUM_RANKS + 256 and tokenizer.eos_token_id == IDS["[EOS]"]
    marks = [IDS["<|im_end|>"], IDS["<|tool_call_end|>"], IDS["[BOS]"] + 1]
    assert tokenizer.decode(marks, skip_special_tokens=True) == "<|tool_call_end|>"


def test_chat_grammars_and_streaming_work_with_it(kimi, encoding):
    tools = [{"type": "function", "function": {"name": "f", "description": "天气"}}]
    prompt = '<|im_system|>[{"function": {"description": "天气", "name": "f"}, "type": "function"}]<|im_end|>'
    prompt += "<|im_user|>user<|im_middle|>你好World<|im_end|><|im_assistant|>assistant<|im_middle|>"
    chat = {"messages": [{"role": "user", "content": "你好World"}], "chat_template_kwargs": {"tools": tools}}
    params = {"max_new_tokens": 40, "temperature": 0, "regex": "世界龘🙂 [a-z]{3}"}
    with tritium.Engine(kimi, device="cpu", max_total_tokens=256) as engine:
        whole = engine.generate(None, params, **chat, return_logprob=True, logprob_start_len=0)
        streamed = [output["text"] for output in engine.generate(None, params, **chat, stream=True)]
    prompt_ids = [token for _, token, _ in whole["meta_info"]["input_token_logprobs"]]
    assert prompt_ids == encoding.encode(prompt, allowed_special="all")
    assert whole["text"][:-3] == "世界龘🙂 " and whole["meta_info"]["finish_reason"]["type"] == "stop"
    assert streamed[-1] == whole["text"] and all(map(whole["text"].startswith, streamed))


def test_the_model_sees_which_functions_it_called(kimi, encoding):
    calls = [
        {"id": f"random{name}", "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"
    ]
    messages = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "randomg", "content": "1"}]
    with serving(kimi, json_model_override_args={"max_position_embeddings": 256}) as site:
        usage = site.openai.chat.completions.create(model="m", messages=messages, max_tokens=1).usage
    prompt = "<|im_user|>assistant<|im_middle|><|tool_calls_section_begin|>"
    for call_id in "functions.f:0", "functions.g:1":
        prompt += f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    prompt += "<|tool_calls_section_end|><|im_end|><|im_user|>tool<|im_middle|>## Return of functions.g:1\n1<|im_end|>"
    prompt += "<|im_assistant|>assistant<|im_middle|>"
    assert usage.prompt_tokens == len(encoding.encode(prompt, allowed_special="all"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ranks: ranks + b"no rank\n", "line 513 of .* is not a token in base64"),
        (lambda ranks: ranks.partition(b"\n")[2], "must have a token for every byte|does not fit the 511 tokens"),
        (lambda ranks: ranks + b"bW9yZSB3b3Jkcw== 512\n", r"gives '\[BOS\]' the id 512, which does not fit"),
    ],
)
def test_a_damaged_file_of_ranks_is_refused(kimi, tmp_path, damage, message):
    shutil.copytree(kimi, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "tiktoken.model"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(tritium.InputError, match=message):
        Checkpoint(str(tmp_path)).tokenizer()
