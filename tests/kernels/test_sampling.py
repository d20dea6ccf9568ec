import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tritium.kernels.catalog import ops
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.target import INTERPRETER
from tritium.kernels.sampling import op as sampling

_lacks_native = bool(library.unsupported(torch.device("cpu"), torch.float32))
NATIVE = pytest.param("native", marks=pytest.mark.skipif(_lacks_native, reason="no native kernels here"))


def draw(name, logits, count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, vary="seed"):
    """`count` draws from one row of logits, with consecutive seeds or at consecutive places in the output."""
    places = torch.arange(count, dtype=torch.int32)
    ints, floats = torch.zeros(count, 8, dtype=torch.int32), torch.zeros(count, 8)
    ints[:, sampling.TOP_K] = top_k
    ints[:, sampling.SEED_LOW if vary == "seed" else sampling.PROMPT_LEN] = -places
    floats[:, sampling.TEMPERATURE], floats[:, sampling.TOP_P], floats[:, sampling.MIN_P] = temperature, top_p, min_p
    tables = torch.zeros_like(places), torch.zeros(count, 1, dtype=torch.int32), ints, floats
    unused = torch.zeros(count, len(logits), dtype=torch.int32), torch.zeros(count, len(logits))
    op = ops["sample"]
    function = op if name == "reference" else Binding(op, op.implementations[name], INTERPRETER)
    return function(logits.repeat(count, 1), places, *tables, *unused)


@pytest.mark.parametrize("vary", ["seed", "index"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 9, "top_p": 0.8, "temperature": 2.0},
    ],
)
def test_draws_follow_the_distribution_that_transformers_samples_from(settings, vary):
    logits, count = torch.randn(24, generator=torch.Generator().manual_seed(1)), 2000
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    filters = LogitsProcessorList(warper(settings[name]) for name, warper in warpers.items() if name in settings)
    expected = filters(None, logits[None])[0].softmax(-1) * count
    seen, kept = draw("torch", logits, count, **settings, vary=vary).bincount(minlength=24), expected > 0
    assert not seen[~kept].any()
    chi_square = ((seen - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-3


@pytest.mark.parametrize("name", ["torch", "triton", NATIVE])
@pytest.mark.parametrize(
    ("logits", "settings"),
    [
        (torch.zeros(1500), {"top_k": 3}),
        (torch.zeros(1500), {"top_p": 0.1}),
        (torch.zeros(1500), {"temperature": 0.0}),
        (torch.linspace(-9, -1, 3000), {"top_k": 2, "top_p": 1e-30}),
        (torch.linspace(3, -3, 3000).half(), {"top_k": 2999, "top_p": 0.999, "min_p": 1e-9}),
        (torch.linspace(-1, 1, 70), {"min_p": 1.0}),
        (torch.tensor([-torch.inf, 1, torch.nan, -torch.inf, 2]), {"top_k": 4, "top_p": 0.99}),
        (torch.tensor([0, torch.inf, 3]), {"top_p": 0.5}),
        (torch.tensor([torch.nan, 1, 3]), {"temperature": 0.0}),
        (torch.full((9,), -torch.inf), {"top_k": 2}),
    ],
)
def test_ties_infinities_and_extreme_filters_draw_as_the_reference_does(name, logits, settings):
    assert draw(name, logits, 3, **settings).tolist() == draw("reference", logits, 3, **settings).tolist()


@pytest.mark.parametrize("top_k", [20, 127], ids=["few candidates", "many candidates"])
def test_a_vocabulary_of_qwen_s_size_draws_as_the_reference_does(top_k):
    logits = torch.randn(151936, generator=torch.Generator().manual_seed(top_k))
    settings = {"temperature": 5.0, "top_k": top_k, "top_p": 0.9}
    assert draw("triton", logits, 2, **settings).tolist() == draw("reference", logits, 2, **settings).tolist()
