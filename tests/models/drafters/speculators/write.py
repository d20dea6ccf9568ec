"""Writes the heads in this folder with `speculators` 0.9.0, and the logits of its own forward pass.

Run it with that library installed, and with tests/ on the path. The tests do not need the library.
"""

import json
import tempfile

import torch
import transformers
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

from support import VOCAB, reference
from support.speculators import DEPTH, HEADS, PROMPT, save_target

DRAFT_VOCAB = 12
LAYER = {
    "vocab_size": VOCAB, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": 8, "attn_implementation": "eager",
}  # fmt: skip
VARIANTS = {
    "llama": {
        "transformer_layer_config": transformers.LlamaConfig(num_hidden_layers=1, **LAYER),
        "norm_before_residual": True,
        "norm_before_fc": True,
    },
    "qwen3": {
        "transformer_layer_config": transformers.Qwen3Config(num_hidden_layers=2, **LAYER),
        "eagle_aux_hidden_state_layer_ids": [1, 3, 6, 7],
        "fc_norm": True,
        "norm_output": True,
    },
}


def make_head(settings):
    verifier = VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"])
    proposals = {"proposal_methods": [GreedyTokenProposalConfig()], "default_proposal_method": "greedy"}
    shared = SpeculatorsConfig(algorithm="eagle3", verifier=verifier, **proposals)
    head = Eagle3DraftModel(Eagle3SpeculatorConfig(speculators_config=shared, draft_vocab_size=DRAFT_VOCAB, **settings))
    torch.manual_seed(0)
    for name, weight in head.named_parameters():
        weight.normal_("norm" in name, 0.3)
    ids = torch.randperm(256)[:DRAFT_VOCAB].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(DRAFT_VOCAB))
    return head.eval()


def greedy_draft(head, target):
    """Return the head's chain after the prompt and the target's next token, and its logits at each level."""
    outputs = target(torch.tensor([PROMPT]), output_hidden_states=True)
    layer_ids = head.target_layer_ids or [2, 4, 5]  # the library's default for 8 layers
    hidden = torch.cat([outputs.hidden_states[layer_id] for layer_id in layer_ids], -1)
    ids = [*PROMPT[1:], int(outputs.logits[0, -1].argmax())]
    logits = []
    head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(PROMPT) - 1]))
    for level in range(DEPTH):  # the library feeds each level the next of `ids`
        logits.clear()
        padded = torch.nn.functional.pad(hidden, (0, 0, 0, level))
        head(padded, torch.tensor([ids]), torch.zeros(1, len(ids), dtype=torch.long), ttt_steps=level + 1)
        best = logits[-1].argmax()
        ids.append(int(best + head.d2t[best]))
    return {"tokens": ids[-DEPTH:], "logits": torch.stack(logits).tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for variant, variant_settings in VARIANTS.items():
            made = make_head(variant_settings)
            made.save_pretrained(HEADS / variant)
            for code in (HEADS / variant).glob("*.py"):  # the library copies its config class there
                code.unlink()
            draft = greedy_draft(made, reference(save_target(folder)))
            (HEADS / variant / "draft.json").write_text(json.dumps(draft) + "\n")
