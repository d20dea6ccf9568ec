"""Perplexity under engine options, on the first 4,096 tokens of the help texts that come with Python.

python examples/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct quantization=int8

Options after `--against` change those before it, and make a baseline. The two engines' predictions are then compared:

python examples/perplexity.py MODEL quantization=fp8 activation_dtype=fp8 --against activation_dtype=model

The divergence and the agreement put both engines' hidden states through the checkpoint's own head. So they leave out
the rounding of an int8 head, which the perplexities include.
"""

import argparse
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritium

TOKENS = 4096
WINDOW = 1024  # the text is scored in separate pieces of so many tokens


class Scores(NamedTuple):
    """What an engine predicts at each position that has a next token."""

    logprobs: torch.Tensor  # [positions], of the text's next token
    hidden_states: torch.Tensor | None  # [positions, hidden], after the last norm

    @property
    def perplexity(self) -> float:
        return float(self.logprobs.double().mean().neg().exp())


def score(model: str, windows: list[list[int]], options: dict[str, str], with_hidden_states: bool) -> Scores:
    """Run the windows through a new engine."""
    asked = {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": with_hidden_states}
    options = {"dtype": "float32"} | options  # unless it is named, so that the figures do not depend on the machine
    with tritium.Engine(model, max_total_tokens=2 * WINDOW, **options) as engine:
        results = engine.generate(None, {"max_new_tokens": 0}, input_ids=windows, **asked)
    infos = [result["meta_info"] for result in results]
    # A window's first token has no logprob, and its last has no next token.
    logprobs = torch.tensor([logprob for info in infos for logprob, _, _ in info["input_token_logprobs"][1:]])
    if not with_hidden_states:
        return Scores(logprobs, None)
    return Scores(logprobs, torch.cat([torch.as_tensor(info["hidden_states"][0])[:-1] for info in infos]))


def matches(logprobs: torch.Tensor, ids: torch.Tensor, reported: torch.Tensor) -> bool:
    """Return whether logprobs [positions, vocabulary] are near those that an engine reported for ids [positions]."""
    return torch.allclose(logprobs.gather(1, ids[:, None])[:, 0], reported, atol=0.2)


@torch.inference_mode()
def compare(model: str, windows: list[list[int]], scores: Scores, baseline: Scores) -> None:
    """Print how far two engines' distributions are apart, over the whole vocabulary."""
    head = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).get_output_embeddings()
    next_ids = torch.tensor([token for window in windows for token in window[1:]])
    divergences = []
    agreements = []
    for positions in torch.arange(len(next_ids)).split(256):
        logprobs = head(scores.hidden_states[positions].float()).log_softmax(1)
        baseline_logprobs = head(baseline.hidden_states[positions].float()).log_softmax(1)
        # One match shows that the model has no scale or cap after its head. The other engine may round its head.
        pairs = ((logprobs, scores), (baseline_logprobs, baseline))
        if not any(matches(computed, next_ids[positions], given.logprobs[positions]) for computed, given in pairs):
            raise SystemExit(
                "neither engine's logits are the product of the checkpoint's head, so they cannot be compared; "
                "if both round their head to int8, give the baseline activation_dtype=model"
            )
        divergences.append((baseline_logprobs.exp() * (baseline_logprobs - logprobs)).sum(1))
        agreements.append(logprobs.argmax(1) == baseline_logprobs.argmax(1))
    print(f"baseline's perplexity {baseline.perplexity:.3f} ({scores.perplexity / baseline.perplexity - 1:+.2%})")
    print(f"mean KL divergence from the baseline {torch.cat(divergences).mean():.4f} nats")
    print(f"top-1 agreement {torch.cat(agreements).float().mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--against", nargs="+", metavar="NAME=VALUE", default=[])
    arguments = parser.parse_args()
    options = dict(option.split("=") for option in arguments.options)
    changes = dict(option.split("=") for option in arguments.against)

    text = "\n".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, truncation=True, max_length=TOKENS)["input_ids"]
    windows = [ids[start : start + WINDOW] for start in range(0, TOKENS, WINDOW)]

    scores = score(arguments.model, windows, options, with_hidden_states=bool(changes))
    print(f"perplexity {scores.perplexity:.3f}", flush=True)
    if changes:
        baseline = score(arguments.model, windows, options | changes, with_hidden_states=True)
        compare(arguments.model, windows, scores, baseline)


if __name__ == "__main__":
    main()
