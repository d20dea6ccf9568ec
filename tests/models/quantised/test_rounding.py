"""Rounding to int4 at load."""

import pytest
import torch

from support import prompt_of, save_tiny
from support.quantised import ONE_LAYER, cached_tokens
from tritium.engine.kv_transfer import identity
from tritium.kernels.linear.quantised import Form
from tritium.models.weights.rounding import quantise

INT4 = Form("int4", 32)


def random_weight(num_rows, num_columns):
    """Return values with heavier tails than a normal distribution's, as trained weights have."""
    normal = torch.randn(2, num_rows, num_columns, generator=torch.Generator().manual_seed(0))
    return normal[0] * (0.3 * normal[1]).exp()


def q4_0(weight):
    """Round as llama.cpp's Q4_0 is defined: the largest magnitude of each 32 values is level -8."""
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / scales).round().clamp(max=7) * scales.half()).view_as(weight)


def test_searched_scales_lose_less_than_q4_0():
    weight = random_weight(64, 256)
    error = (quantise(weight, INT4).dequantise() - weight).square().sum()
    assert error < 0.95 * (q4_0(weight) - weight).square().sum()


@pytest.mark.parametrize("scale", [0.0, 2.0**-80, 0.5, -0.5, 2.0**100])
def test_values_on_a_grid_are_kept_at_any_size(scale):
    weight = torch.arange(-8.0, 8.0).repeat(3, 4) * scale
    assert torch.equal(quantise(weight, INT4).dequantise(), weight)


def test_a_row_is_rounded_alike_among_any_others():
    weight = random_weight(300, 1024)  # more than a CPU searches at once
    assert torch.equal(quantise(weight, INT4).dequantise()[-3:], quantise(weight[-3:], INT4).dequantise())


@pytest.mark.parametrize(("kind", "is_affected"), [("int4", True), ("int8", False)])
def test_earlier_pages_miss_only_with_int4(tmp_path, monkeypatch, kind, is_affected):
    path = save_tiny(tmp_path / "model", **ONE_LAYER)
    storage = tmp_path / "pages"
    prompt = prompt_of(21)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(identity, "_facts_since_version_1", lambda runner: {})
        cached_tokens(path, storage, prompt, quantization=kind)

    assert cached_tokens(path, storage, prompt, quantization=kind) == (0 if is_affected else 20)
    assert cached_tokens(path, storage, prompt, quantization=kind) == 20
