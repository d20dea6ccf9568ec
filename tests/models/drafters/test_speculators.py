"""EAGLE3 heads in the `speculators` format, against that library's own forward pass, and on other kinds of target."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import TOLERANCE, Bench, assert_oracle, fixed, reference, save_tiny
from support.drafts import draft_at_random
from support.media import SPECIAL_BANNED, assert_matches, marks, picture, plain, processed, save_family, submit
from support.speculators import DEPTH, HEADS, PROMPT, save_target

NARROW = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


def drafting(target, head, **options):
    """Return an engine that drafts a chain of the full depth in every step."""
    options |= {"speculative_algorithm": "EAGLE3", "speculative_num_steps": DEPTH, "disable_cuda_graph": True}
    bench = Bench(target, speculative_draft_model_path=str(head), **options)
    policy = bench.core.scheduler.draft_policy
    del policy.drafts[:-1]
    return draft_at_random(bench, none=0)


def changed_head(folder, layers=(), **settings):
    shutil.copytree(HEADS / "llama", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["transformer_layer_config"].update(layers)
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def record_calls(owner, method):
    """Return a list that gets the arguments and the result of each later call of a method."""
    calls = []
    original = getattr(owner, method)

    def recording(*args):
        result = original(*args)
        calls.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, result)))
        return result

    setattr(owner, method, recording)
    return calls


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_the_first_draft_has_the_logits_and_tokens_of_the_library(target, variant):
    bench = drafting(target, HEADS / variant, chunked_prefill_size=7)
    head = bench.core.runner.decoding.drafter.model
    calls = record_calls(head, "head")
    assert_oracle(target, PROMPT, bench.run([PROMPT], fixed(8))[0])
    expected = json.loads((HEADS / variant / "draft.json").read_text())
    logits = torch.stack([result[0] for _, result in calls[:DEPTH]])
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=TOLERANCE, rtol=0)
    assert head.vocabulary[logits.argmax(1)].tolist() == expected["tokens"]


@pytest.mark.slow
def test_a_head_has_the_window_of_its_layer_types(target, tmp_path):
    bench = drafting(target, changed_head(tmp_path, {"layer_types": ["sliding_attention"], "sliding_window": 5}))
    assert [group.window for group in bench.core.runner.decoding.drafter.model.groups] == [5]
    assert_oracle(target, PROMPT, bench.run([PROMPT], fixed(12))[0])


def test_a_head_reads_the_hidden_states_of_a_hybrid_target(tmp_path):
    recurrent = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    path = save_tiny(
        tmp_path / "target", "Qwen3_5", num_hidden_layers=4, linear_value_head_dim=16, **NARROW, **recurrent
    )
    bench = drafting(path, changed_head(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[1, 2, 3]))
    calls = record_calls(bench.core.runner.decoding.drafter.model, "condense")
    assert_oracle(path, PROMPT, bench.run([PROMPT], fixed(8))[0])
    (_, _, tapped), _ = calls[0]
    expected = reference(path)(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1:4]
    torch.testing.assert_close(torch.stack(tapped)[:, : len(PROMPT)], torch.cat(expected), atol=TOLERANCE, rtol=1e-4)


@pytest.mark.slow
def test_a_head_with_partial_mrope_drafts_for_a_multimodal_target(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
    text = NARROW | {"head_dim": 8, "num_hidden_layers": 4, "rope_parameters": rope, "vocab_size": 384}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    path = save_family(tmp_path / "target", "Qwen3_5", text_config=text)
    layers = {"rope_parameters": rope, "vocab_size": 384}
    head = changed_head(tmp_path / "head", layers, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    tensors = {name: tensor.clone() for name, tensor in load_file(head / "model.safetensors").items()}
    del tensors["embed_tokens.weight"]
    save_file(tensors, head / "model.safetensors")

    bench = drafting(path, head, chunked_prefill_size=7)
    prompt = f"Look: {marks('Qwen3_5')['image']}?"
    job = submit(bench, prompt, plain(8), image_data=picture(0))
    bench.finish()
    assert_matches(path, processed(path, prompt, [picture(0)]), bench.results[job], SPECIAL_BANNED)
    assert bench.results[job]["meta_info"]["spec_draft_token_num"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculators_model_type": "dflash"}, "'dflash', and only 'eagle3'"),
        ({"transformer_layer_config": None}, "must have a transformer_layer_config"),
        ({"transformer_layer_config": {"model_type": "gemma"}}, "of the type 'gemma'"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, "eagle_aux_hidden_state_layer_ids must be an integer"),
        ({"norm_before_residual": "no"}, "norm_before_residual must be true or false"),
        ({"norm_before_fc": False}, "unused: input_norm.weight"),
    ],
)
def test_a_config_that_cannot_run_says_why(target, tmp_path, settings, message):
    with pytest.raises(tritium.InputError, match=f"^speculative_draft_model_path: .*{message}"):
        drafting(target, changed_head(tmp_path, **settings))
