"""Perplexity under engine options, on the first 4,096 tokens of the help texts that come with Python.

python examples/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct quantization=int8
"""

import math
import sys
from pydoc_data.topics import topics

from transformers import AutoTokenizer

import tritium

TOKENS = 4096
WINDOW = 1024  # the text is scored in separate pieces of so many tokens

model = sys.argv[1]
options = dict(argument.split("=") for argument in sys.argv[2:])

text = "\n".join(topics[name] for name in sorted(topics))
ids = AutoTokenizer.from_pretrained(model)(text, truncation=True, max_length=TOKENS)["input_ids"]
windows = [ids[start : start + WINDOW] for start in range(0, TOKENS, WINDOW)]

with tritium.Engine(model, max_total_tokens=2 * WINDOW, **options) as engine:
    results = engine.generate(None, {"max_new_tokens": 0}, input_ids=windows, return_logprob=True, logprob_start_len=0)
    logprobs = []
    for result in results:
        scored_tokens = result["meta_info"]["input_token_logprobs"][1:]  # a window's first token has no logprob
        logprobs += [logprob for logprob, _, _ in scored_tokens]
    print(f"perplexity {math.exp(-sum(logprobs) / len(logprobs)):.3f}")
