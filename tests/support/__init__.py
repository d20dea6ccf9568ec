"""Tiny models, the transformers oracle, and an engine that a test steps by hand."""

import random
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tritium.compiler.streams import DeferredStream
from tritium.engine.core.stages.encoders import EncoderStage
from tritium.engine.kv_transfer.stage import PageStage
from tritium.perf.driver import Driver

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, EOS, CONTEXT, HIDDEN = 264, 256, 160, 48
TOLERANCE = 1e-4
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{{ speaker | default('assistant') }}: {% endif %}"
)


def byte_tokenizer():
    """A token for each byte, so that most characters beyond ASCII span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def save_tiny(folder, family="Llama", shard_size="1GB", **changes):
    """Weights are large enough for attention to matter, and norms and biases are random too."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": CONTEXT}
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(**sizes | heads | {"eos_token_id": EOS} | changes)
    model, generator = kind(config), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 0.2, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def reference(path):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(path, **settings).eval().requires_grad_(False)


def oracle(path, ids):
    """Logprobs [tokens, vocab] of a sequence alone on transformers."""
    return reference(path)(torch.tensor([list(ids)])).logits[0].log_softmax(-1)


def assert_oracle(path, prompt, result, greedy=True, tolerance=TOLERANCE):
    """Every logprob in the result is transformers', and greedy tokens are its most likely."""
    meta, output = result["meta_info"], result["output_ids"]
    ids = [*prompt, *output]
    expected, first = oracle(path, ids), len(prompt) - len(meta["input_token_logprobs"])
    triples = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    if meta["finish_reason"]["type"] == "abort" and not output:
        return
    assert [token for _, token, _ in triples] == ids[first:]
    for position, (logprob, token, _) in enumerate(triples, first):
        if position == 0:
            assert logprob is None
            continue
        assert abs(logprob - expected[position - 1, token]) < tolerance, f"position {position}"
        if greedy and position >= len(prompt):
            assert logprob > expected[position - 1].max() - tolerance, f"position {position}"


def assert_same(got, want):
    """Numbers may differ by rounding, and nothing else but the figures of caches and drafts."""
    if isinstance(want, dict):
        for name in want.keys() - {"id", "cached_tokens"}:
            assert_same(got[name], want[name])
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == (pytest.approx(want, abs=TOLERANCE) if isinstance(want, float) else want)


def prompt_of(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(256) for _ in range(length)]


def fixed(count, **params):
    return {"max_new_tokens": count, "ignore_eos": True, "temperature": 0, **params}


def tiers_of(core):
    """The cache tiers of a core's first replica."""
    return core.replicas[0].find_stage(PageStage).tiers


class Bench(Driver):
    """By default its stream is deferred, its free pages hold NaN, and its logprobs are raw, as the oracle's are."""

    def __init__(self, path, seed=0, record=False, **options):
        defaults = {"device": "cpu", "page_size": 4, "max_total_tokens": 512, "max_running_requests": 8}
        defaults["logprobs_mode"] = "raw"
        self.stream = DeferredStream(seed)
        super().__init__({"model_path": path, **defaults, **options}, self.stream, record)

    @property
    def encoders(self):
        return self.replica.find_stage(EncoderStage)

    def submit(self, ids, params, **arguments):
        return super().submit(ids, params, **{"return_logprob": True} | arguments)

    def step(self):
        super().step()
        self.poison()

    @torch.inference_mode()
    def poison(self):
        """Steps still in flight run after this, so one that reads a page which was freed too early gets NaN."""
        layers = self.core.runner.kv_cache.layers
        for group, allocator in enumerate(self.scheduler.allocators):
            allocator.audit()
            free = {*allocator.free[: allocator.num_free].tolist(), -1}
            if allocator.lower_tier:
                free -= allocator.lower_tier.being_saved.keys()  # a step would wait before it used them
                allocator.lower_tier.memory[allocator.lower_tier.free] = 255
            for pool in (pool for own, pools in layers if own == group for pool in pools):
                pool[list(free)] = torch.nan

    def finish(self, steps=2000):
        for _ in range(steps):
            if self.core.idle:
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run(self, prompts, params, **arguments):
        each = params if isinstance(params, list) else [params] * len(prompts)
        jobs = [self.submit(ids, own, **arguments) for ids, own in zip(prompts, each, strict=True)]
        self.finish()
        return [self.results[job] for job in jobs]
