"""EAGLE heads against a forward pass with no cache."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import TOLERANCE, Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import Head, draft_at_random, logit_errors
from support.sparse import save_sparse
from support.v4 import save_v4


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """It has enough layers for EAGLE3's usual three."""
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.mark.parametrize("topk", [1, 3])
@pytest.mark.parametrize("version", [1, 3])
def test_a_head_s_logits_equal_a_forward_pass_without_a_cache(deep, tmp_path, version, topk):
    head = Head(deep, version).learn(60)
    options = {"speculative_algorithm": "EAGLE3" if version == 3 else "EAGLE", "speculative_eagle_topk": topk}
    options |= {"speculative_draft_model_path": head.save(tmp_path, pickled=topk == 1), "speculative_num_steps": 3}
    bench = draft_at_random(Bench(deep, chunked_prefill_size=7, disable_cuda_graph=True, **options))
    errors = logit_errors(bench, head, head.ids if version == 3 else slice(None))
    # The second prompt parts from the first at a page's edge, where the head's last slot holds another token.
    for prompt, cached in (prompt_of(18), 0), (prompt_of(16) + prompt_of(3, 1), 12):
        assert bench.run([prompt], fixed(14))[0]["meta_info"]["cached_tokens"] == cached
    assert len(errors) > 20 and max(errors) < 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_a_trained_head_gets_drafts_accepted_and_a_tree_more_than_a_chain(tiny, drafters, kind):
    prompts, lengths = [prompt_of(12, seed) for seed in range(4)], []
    for name in kind, f"{kind} tree":
        bench = draft_at_random(Bench(tiny, **drafters[name]), none=0)
        bench.run(prompts, fixed(20))
        lengths.append(bench.core.stats()["accept_length"])
    assert 1.3 < lengths[0] < lengths[1], lengths


def test_eagle3_reads_past_a_carried_selection_and_refuses_several_streams(deep, tmp_path):
    head = Head(deep, 3, [0, 1, 2]).save(tmp_path / "head", [0, 1, 2])
    options, glm = (
        {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": head},
        save_sparse(tmp_path / "glm"),
    )
    assert_oracle(glm, prompt_of(12), draft_at_random(Bench(glm, **options)).run([prompt_of(12)], fixed(4))[0])
    with pytest.raises(tritium.InputError, match="hyper-connections"):
        Bench(save_v4(tmp_path / "v4"), **options)


class Trap:
    def __reduce__(self):
        return os.getcwd, ()


def test_a_head_that_does_not_fit_says_why(tiny, deep, tmp_path):
    def refusal(target, algorithm="EAGLE3"):
        with pytest.raises(tritium.InputError, match=r"^speculative_draft_model_path: ") as caught:
            Bench(target, speculative_algorithm=algorithm, speculative_draft_model_path=tmp_path)
        return str(caught.value)

    Head(deep, 3).save(tmp_path)
    assert "the target has 2 layers" in refusal(tiny) and "not an EAGLE head" in refusal(deep, "EAGLE")
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items()}
    for changed, message in (
        (tensors | {"d2t": tensors["d2t"] + 100}, "d2t must map"),
        ({name: each for name, each in tensors.items() if name != "d2t"}, "d2t must map"),
        ({name: each for name, each in tensors.items() if name != "fc.weight"}, "missing: fc.weight"),
    ):
        save_file(changed, file)
        assert message in refusal(deep)
    file.unlink()
    torch.save({"fc.weight": Trap()}, tmp_path / "pytorch_model.bin")
    assert "cannot read" in refusal(deep)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    assert "its vocabulary has 300 tokens, and the target's 264" in refusal(deep)
