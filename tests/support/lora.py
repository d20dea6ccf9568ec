"""Adapters that PEFT writes, and PEFT as their oracle."""

import warnings
from functools import cache
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import TOLERANCE, fixed, oracle, prompt_of

PROMPTS = [prompt_of(length, length) for length in (37, 3, 17, 26, 9, 5)]
# Settings for `save_adapter` that adapt the stacked weights of the routed experts, and nothing else.
EXPERTS_ONLY = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def _base(path, kind="AutoModelForCausalLM"):
    return getattr(transformers, kind).from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder, base, seed=0, kind="AutoModelForCausalLM", **settings):
    """Both matrices are random, and large enough to change every answer."""
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
        model, generator = peft.get_peft_model(_base(base, kind), config), torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, 0.15, generator=generator)
        model.save_pretrained(folder)
    return str(folder)


def save_adapter_for_each_expert(folder, base, seed=0, projections=("gate_proj", "up_proj", "down_proj")):
    """An adapter as PEFT writes it under transformers 4, where each expert is a module with a pair of its own."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(Path(base, "model.safetensors")).items()):
        module = name.removesuffix(".weight")
        if ".experts." in module and module.endswith(projections):
            outputs, inputs = weight.shape
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.15 * torch.randn(3, inputs, generator=generator)
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.15 * torch.randn(outputs, 3, generator=generator)
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=list(projections)).save_pretrained(str(folder))
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    return str(folder)


@cache
def adapted(base, folder, kind="AutoModelForCausalLM"):
    return peft.PeftModel.from_pretrained(_base(base, kind), folder).eval().requires_grad_(False)


def assert_peft(base, folder, prompt, result):
    """A greedy result is PEFT's for the request alone, and not the base model's; or with no folder, it is."""
    ids, meta = [*prompt, *result["output_ids"]], result["meta_info"]
    triples = [each for each in meta["input_token_logprobs"] + meta["output_token_logprobs"] if each[0] is not None]
    got, tokens = torch.tensor([each[0] for each in triples]), torch.tensor(ids[-len(triples) :])[:, None]
    plain = oracle(base, ids)
    own = adapted(base, folder)(torch.tensor([ids])).logits[0].log_softmax(-1) if folder else plain
    want, unadapted = (each[-len(triples) - 1 : -1].gather(1, tokens)[:, 0] for each in (own, plain))
    torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=0)
    made = len(result["output_ids"])
    assert made and (got[-made:] > own[-made - 1 : -1].amax(1) - TOLERANCE).all()
    assert not folder or (want - unadapted).abs().max() > 100 * TOLERANCE


def assert_mixed_batch(bench, base, folders, prompts=PROMPTS, tokens=8, **arguments):
    """The prompts take the adapters, and none, in turn. They run on a `Bench`."""
    names = [[*folders, None][i % (len(folders) + 1)] for i in range(len(prompts))]
    jobs = [bench.submit(ids, fixed(tokens), lora_path=n, **arguments) for ids, n in zip(prompts, names, strict=True)]
    bench.finish()
    for ids, name, job in zip(prompts, names, jobs, strict=True):
        assert_peft(base, folders.get(name), ids, bench.results[job])
    return [bench.results[job] for job in jobs]


def assert_mixed_on_ranks(engine, base, folders, prompts=PROMPTS, tokens=8):
    """As `assert_mixed_batch`, on an `Engine`."""
    names = [[*folders, None][i % (len(folders) + 1)] for i in range(len(prompts))]
    asked = {"return_logprob": True, "logprob_start_len": 0}
    results = engine.generate(None, fixed(tokens), input_ids=prompts, lora_path=names, **asked)
    for ids, name, result in zip(prompts, names, results, strict=True):
        assert_peft(base, folders.get(name), ids, result)
