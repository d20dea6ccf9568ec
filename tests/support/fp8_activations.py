"""transformers with each projection's inputs rounded to FP8 by compressed-tensors, as the oracle of W8A8."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from support import VOCAB, fixed, prompt_of

# A last bit can move a value to the next code, which changes all that follows. So many short prompts are compared.
PROMPTS = [prompt_of(3, seed) for seed in range(9)]
SMALL = {"page_size": 4, "max_total_tokens": 256, "logprobs_mode": "raw"}
_UNQUANTISED_SIZES = {VOCAB, 4}  # of the head, and of routers and adapters


class RoundedInputs(TorchFunctionMode):
    """Rounds the inputs of linear layers: by token, by group of a token's inputs, or with a static scale."""

    def __init__(self, group=0, static_scale=None):
        super().__init__()
        self.group = group
        self.static_scale = static_scale

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and not _UNQUANTISED_SIZES & set(args[1].shape):
            args = self.rounded(args[0]), *args[1:]
        return function(*args, **kwargs or {})

    def rounded(self, x):
        from compressed_tensors.quantization import QuantizationArgs
        from compressed_tensors.quantization.lifecycle.forward import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams

        settings = QuantizationArgs(num_bits=8, type="float", strategy="channel")
        rows = x.reshape(-1, min(self.group or x.shape[-1], x.shape[-1]))
        scales, _ = calculate_qparams(rows.amin(1, keepdim=True), rows.amax(1, keepdim=True), settings)
        if self.static_scale:
            scales = torch.full_like(scales, self.static_scale)
        return fake_quantize(rows, scales, None, settings).view(x.shape)


def logprobs_of(engine, prompts=PROMPTS, **request):
    """Return the logprobs [prompts, 2] of each prompt's later tokens."""
    results = engine.generate(None, fixed(1), input_ids=prompts, return_logprob=True, logprob_start_len=0, **request)
    return torch.tensor([[entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]] for result in results])


@torch.no_grad()
def expected_logprobs(model):
    ids = torch.tensor(PROMPTS)
    return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def distance(got, want):
    """Return the largest difference of a prompt's logprobs, for the median prompt."""
    return float((got - want).abs().amax(1).median())


def assert_rounded_oracle(got, model, **rounding):
    """The logprobs are those of the model with rounded inputs, and not those without."""
    with RoundedInputs(**rounding):
        assert distance(got, expected_logprobs(model)) < 1e-4
    assert distance(got, expected_logprobs(model)) > 3e-3
