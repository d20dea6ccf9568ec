"""transformers, with keys and values rounded to 8 bits as they enter its cache."""

from contextlib import ExitStack
from itertools import islice
from unittest.mock import patch

import torch
from transformers.cache_utils import Cache

from support import TOLERANCE, reference

# Two right computations differ by less than this share of a tensor's size, and may so round a value differently.
_NEAR_TIE, _MAX_TRIES = 1e-5, 1000


def _rounded(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _logprobs(model, inputs, flipped):
    """And the places that are near a tie. Those in `flipped` round to its other side."""
    ties, calls, update = [], [], Cache.update

    def stored(x):
        margin, own = _NEAR_TIE * x.square().mean().sqrt(), _rounded(x).flatten()
        low, high = _rounded(x - margin).flatten(), _rounded(x + margin).flatten()
        for index in (low != high).nonzero()[:, 0].tolist():
            ties.append(place := (len(calls), index))
            if place in flipped:
                own[index] = low[index] + high[index] - own[index]
        calls.append(x)
        return own.view(x.shape)

    def rounding_update(cache, k, v, *args, **more):
        return update(cache, stored(k), stored(v), *args, **more)

    def round_entries(compressor, args, output):
        """DeepSeek V4's compressed entries do not pass through `Cache.update`."""
        return (stored(output[0]), *output[1:])

    with patch.object(Cache, "update", rounding_update), ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("self_attn.compressor"):
                hooks.enter_context(module.register_forward_hook(round_entries))
        return model(**inputs, use_cache=True).logits[0].log_softmax(-1), ties


def assert_rounded(path, prompt, result, model=None, is_greedy=True, **inputs):
    """The result has the greedy tokens and the logprobs of that model, and not those of the plain one."""
    model, output = model or reference(path), result["output_ids"]
    inputs["decoder_input_ids" if inputs else "input_ids"] = torch.tensor([prompt + output[:-1]])
    got = torch.tensor([logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]])

    def error(logprobs):
        own = logprobs[-len(output) :]
        difference = (own[range(len(output)), output] - got).abs().max()
        return max(difference, (own.amax(1) - got).max()) if is_greedy else difference

    assert error(model(**inputs).logits[0].log_softmax(-1)) > 10 * TOLERANCE
    tried, errors = [()], []
    for flipped in islice(tried, _MAX_TRIES):
        logprobs, ties = _logprobs(model, inputs, flipped)
        errors.append(error(logprobs))
        if errors[-1] < TOLERANCE:
            return
        tried += [(*flipped, tie) for tie in ties if (tie,) > flipped[-1:]]
    raise AssertionError(f"logprobs differ by {errors[0]:.2g}, and by {min(errors):.2g} whichever way ties are rounded")
