"""What `dtype="auto"` chooses on a CPU, and how near an engine in bfloat16 stays to float32."""

import logging

import pytest
import torch
import transformers
from native_builds import TESTED_SETS, force_instructions

import tritium
from support import SMOLLM, fixed, oracle, prompt_of, save_tiny
from tritium.engine.worker import dtypes
from tritium.kernels.native import instruction_sets, library
from tritium.perf.model_spec import ModelSpec

pytestmark = pytest.mark.skipif(
    bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="no native kernels here"
)
WITHOUT_BF16, WITH_BF16 = TESTED_SETS
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book. "
    "In 1887 a storm broke two of the windows, so he sent a letter to the harbour office:\n\n"
    "def total_cost(panes, price):\n    return panes * price + 12\n\nThe answer came three weeks later."
)


@pytest.fixture(scope="module")
def bfloat16_checkpoint(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("bfloat16"))
    transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).save_pretrained(path)
    return path


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(dtypes, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(instruction_sets, "has_amx", lambda: False)
    force_instructions(monkeypatch, WITH_BF16)


def chosen(path, **options):
    return ModelSpec({"model_path": path, "device": "cpu"} | options).dtype


def test_auto_takes_the_checkpoints_bfloat16_with_graphs_and_says_so(bfloat16_checkpoint, cpu_with_bfloat16, caplog):
    caplog.set_level(logging.INFO, "tritium")
    results = []
    for options in {}, {"dtype": "bfloat16", "disable_cuda_graph": True}:
        with tritium.Engine(bfloat16_checkpoint, device="cpu", **options) as engine:
            result = engine.generate(None, fixed(8), input_ids=prompt_of(9), return_logprob=True)
            results.append(result["meta_info"]["output_token_logprobs"])
            stats = engine.stats()
        assert stats["kernels"]["linear"] == stats["kernels"]["attention"] == "native"
        assert bool(stats["graph_replays"]) == (not options)
    assert results[0] == results[1]
    assert caplog.text.count("dtype bfloat16 (auto: the checkpoint's") == 1


@pytest.mark.parametrize(
    "options", [{"kernel_backend": "torch"}, {"attention_backend": "torch"}, {"is_embedding": True}], ids=str
)
def test_auto_stays_float32_where_bfloat16_would_be_slower_or_coarser(bfloat16_checkpoint, cpu_with_bfloat16, options):
    assert chosen(bfloat16_checkpoint, **options) == torch.float32


def test_auto_needs_the_checkpoint_the_processor_and_the_compiler(
    tiny, bfloat16_checkpoint, cpu_with_bfloat16, monkeypatch
):
    assert chosen(bfloat16_checkpoint) == torch.bfloat16
    assert chosen(tiny) == torch.float32
    with monkeypatch.context() as patch:
        patch.setattr(dtypes, "cpu_has_bfloat16", lambda: False)
        assert chosen(bfloat16_checkpoint) == torch.float32
    force_instructions(monkeypatch, WITHOUT_BF16)
    assert chosen(bfloat16_checkpoint) == torch.float32
    monkeypatch.setattr(instruction_sets, "has_amx", lambda: True)
    assert chosen(bfloat16_checkpoint) == torch.bfloat16
    monkeypatch.setattr(library, "library", lambda dtype: "no compiler")
    assert chosen(bfloat16_checkpoint) == torch.float32


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("instructions", TESTED_SETS, ids=lambda instructions: instructions.name)
def test_smollms_logprobs_are_as_near_float32s_as_those_of_transformers_in_bfloat16(monkeypatch, instructions):
    force_instructions(monkeypatch, instructions)
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(TEXT).input_ids
    with tritium.Engine(SMOLLM, device="cpu", dtype="bfloat16", max_total_tokens=256) as engine:
        asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
        top = engine.generate(None, fixed(0), input_ids=ids, **asked)["meta_info"]["input_top_logprobs"][1:]
    own = torch.tensor([[logprob for logprob, _, _ in position] for position in top])
    tokens = torch.tensor([[token for _, token, _ in position] for position in top])

    in_bfloat16 = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16).requires_grad_(False)
    theirs, their_tokens = in_bfloat16(torch.tensor([ids[:-1]])).logits[0].float().log_softmax(1).topk(20)
    exact = oracle(SMOLLM, ids[:-1])
    own_errors = (own - exact.gather(1, tokens)).abs().mean(1)
    their_errors = (theirs - exact.gather(1, their_tokens)).abs().mean(1)

    print(f"mean error {own_errors.mean():.4f}; transformers' {their_errors.mean():.4f}")
    assert own_errors.mean() <= their_errors.mean()


def test_logits_stay_float32_through_drafts_and_updates(bfloat16_checkpoint):
    def logprobs(engine):
        result = engine.generate(None, fixed(8), input_ids=prompt_of(5) * 3, return_logprob=True, top_logprobs_num=8)
        return torch.tensor([[entry[0] for entry in top] for top in result["meta_info"]["output_top_logprobs"]])

    options = {"device": "cpu", "dtype": "bfloat16", "max_total_tokens": 256}
    with tritium.Engine(bfloat16_checkpoint, **options) as engine:
        plain = logprobs(engine)
        assert engine.stats()["kernels"]["wide_linear"] == "panels"
    with tritium.Engine(bfloat16_checkpoint, speculative_algorithm="NGRAM", **options) as engine:
        engine.update_weights_from_disk(bfloat16_checkpoint)
        torch.testing.assert_close(logprobs(engine), plain, atol=1e-5, rtol=0)
