"""Checks the arguments that ask for more than tokens: logprobs, hidden states and a model's declared outputs.

A *declared output* is a per-token tensor that a model offers besides its logits, such as `routed_experts`.
"""

from collections.abc import Mapping

from tritium import values
from tritium.batch.request import Readout
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.result_sizes import MAX_LOGPROBS, MAX_OUTPUTS
from tritium.errors import InputError

# The declared outputs that `return_<name>` may ask for, and which engines have each.
_DECLARED_OUTPUTS = {
    "routed_experts": "a native model with a mixture of experts",
    "indexer_topk": "a native model with an indexer, and if that is large, enable_return_indexer_topk at start",
}


def parse_readout(
    arguments: Arguments,
    prompt_len: int,
    max_new_tokens: int,
    vocab_size: int,
    output_widths: Mapping[str, int],
    logprobs_mode: str,
) -> Readout | None:
    """Return the `Readout` that lists a request's extra outputs, or None if it asks for none.

    `output_widths` has the values that one token gives, for each output that the model declares.
    """
    start = values.integer("logprob_start_len", arguments.logprob_start_len, -1, prompt_len)
    top_k = values.integer("top_logprobs_num", arguments.top_logprobs_num, 0, vocab_size)
    token_ids = tuple(values.token_ids("token_ids_logprob", arguments.token_ids_logprob, vocab_size))
    hidden_states = values.flag("return_hidden_states", arguments.return_hidden_states)
    outputs = _requested_outputs(arguments, prompt_len + max_new_tokens, output_widths)
    if not values.flag("return_logprob", arguments.return_logprob):
        return Readout(hidden_states=hidden_states, outputs=outputs) if hidden_states or outputs else None

    num_scored_prompt_tokens = prompt_len - start if start >= 0 else 0
    if num_scored_prompt_tokens and arguments.input_embeds is not None:
        raise InputError(f"logprob_start_len={start} needs the prompt's token ids, and input_embeds has none")
    num_values = (num_scored_prompt_tokens + max_new_tokens) * (top_k + len(token_ids))
    if num_values > MAX_LOGPROBS:
        raise InputError(
            f"top_logprobs_num and token_ids_logprob ask for {num_values} values; the limit is {MAX_LOGPROBS}"
        )
    prefers_raw = values.flag("raw_logprobs", arguments.raw_logprobs)
    return Readout(
        logprobs=True,
        prompt_start=start if num_scored_prompt_tokens else None,
        top_k=top_k,
        token_ids=token_ids,
        hidden_states=hidden_states,
        outputs=outputs,
        processed=logprobs_mode == "processed" or (logprobs_mode == "auto" and not prefers_raw),
    )


def _requested_outputs(arguments: Arguments, num_tokens: int, output_widths: Mapping[str, int]) -> tuple[str, ...]:
    """Return the names of the declared outputs that a request of up to `num_tokens` tokens asks for."""
    names = [name for name in _DECLARED_OUTPUTS if values.flag(f"return_{name}", getattr(arguments, f"return_{name}"))]
    for name in names:
        if name not in output_widths:
            raise InputError(f"return_{name} needs {_DECLARED_OUTPUTS[name]}")
        num_values = num_tokens * output_widths[name]
        if num_values > MAX_OUTPUTS:
            raise InputError(
                f"return_{name} asks for {num_values} values of {num_tokens} tokens; the limit is {MAX_OUTPUTS}"
            )
    return tuple(names)
