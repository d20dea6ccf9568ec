import json
import logging
import random
import re
from pathlib import Path

import pytest
import transformers

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from tritium.cli.main import run
from tritium.perf.verify.sweep import architectures, sweep

ARCHITECTURES_PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"

MLA = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
MLA |= {"head_dim": 8, "num_key_value_heads": 6, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
MLA |= {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("Olmo2", {}, {}),
        ("Cohere2", {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("Granite", {"logits_scaling": 3.0, "attention_multiplier": 0.4}, {"kernel_backend": "triton"}),
        ("DeepseekV3", MLA, {"model_impl": "transformers"}),
        ("Gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}, {"model_impl": "transformers"}),
    ],
)
def test_the_fallback_matches_with_chunks_hits_and_retraction(tmp_path, caplog, family, changes, options):
    path, prompts = save_tiny(tmp_path, family, **changes), [prompt_of(21), prompt_of(26), prompt_of(3, 1)]
    with caplog.at_level(logging.WARNING, "tritium"):
        bench = Bench(path, max_total_tokens=48, chunked_prefill_size=16, **options)
    assert ("transformers' code runs it" in caplog.text) == ("model_impl" not in options)
    results = bench.run(prompts, fixed(12))
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    assert results[1]["meta_info"]["cached_tokens"] == 20 and bench.core.stats()["retractions"]


def config_only(folder, kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", {}, "does not use transformers' attention interface"),
        ("falcon_mamba", {}, "recurrent or convolutional"),
        ("doge", {}, "mask itself"),
        ("bert", {}, "neither causal nor a sliding window"),
        ("bart", {"is_encoder_decoder": False, "is_decoder": True}, "their place in a step"),
    ],
)
def test_what_it_would_run_wrongly_is_refused_before_any_weight_is_read(tmp_path, capsys, kind, changes, reason):
    with pytest.raises(ValueError, match=f"{reason}.*tritium port"):
        tritium.Engine(config_only(tmp_path, kind, **changes), device="cpu")
    assert run(["models", str(tmp_path)]) == 1 and reason in capsys.readouterr().out


def test_native_alone_and_what_needs_it_are_refused(tmp_path):
    path = save_tiny(tmp_path, "Olmo2")
    with pytest.raises(ValueError, match="no native file"):
        Bench(path, model_impl="native")


def test_pickled_weights_are_never_loaded(tmp_path):
    path = Path(save_tiny(tmp_path, "Olmo2"))
    (path / "model.safetensors").rename(path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors only"):
        Bench(str(path))


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    path, marker = Path(save_tiny(tmp_path / "model")), tmp_path / "ran"
    (path / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"]}
    own["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="--trust-remote-code"):
        Bench(str(path))
    assert not marker.exists()
    assert_oracle(tiny, prompt_of(9), Bench(str(path), trust_remote_code=True).run([prompt_of(9)], fixed(3))[0])
    assert run(["verify", str(path), "--tiny", "--trust-remote-code"]) == 0


@pytest.mark.sweep(sample=0)
@pytest.mark.slow
def test_the_sweep_finds_no_model_that_differs_and_the_docs_have_its_table(tmp_path, capsys):
    assert run(["models", "--sweep", "--output", str(tmp_path / "table.md")]) == 0
    assert sum(line.startswith(("native", "fallback")) for line in capsys.readouterr().out.splitlines()) >= 60
    page = ARCHITECTURES_PAGE.read_text()
    if f"transformers {transformers.__version__}:" in page:
        assert (tmp_path / "table.md").read_text() == page


@pytest.mark.slow
def test_a_sample_of_the_sweep_runs_as_the_docs_say(request):
    page, known = ARCHITECTURES_PAGE.read_text(), architectures()
    names = random.Random(request.config.getoption("--sweep-seed")).sample(list(known), 10)
    for swept in sweep(names, ()):
        assert swept.outcome != "DIFFERS", swept
        if f"transformers {transformers.__version__}:" in page:
            assert re.search(rf"^\| {swept.outcome} \|.*`{swept.name}`", page, re.MULTILINE), swept
