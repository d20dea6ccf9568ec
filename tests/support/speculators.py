"""The target and the prompt of the EAGLE3 heads that the `speculators` library wrote."""

from pathlib import Path

from support import prompt_of, save_tiny

HEADS = Path(__file__).parents[1] / "models" / "drafters" / "speculators"
PROMPT = prompt_of(10)
DEPTH = 3


def save_target(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_tiny(folder, num_hidden_layers=8, **sizes)
