"""A layer's `Weight`, as a model file meets it."""

import pytest
import torch

from tritium.errors import InputError
from tritium.layers import Embedding, Kernels, Linear
from tritium.models.loading.loader import fill, pack_weights
from tritium.models.loading.matching import match_tensors
from tritium.models.loading.stored import Stored


def quantising_kernels():
    kernels = Kernels(torch.device("cpu"), torch.float32)
    kernels.defers_weights = True
    return kernels


def test_a_weight_takes_no_memory_before_its_format_is_known():
    layer = Linear(quantising_kernels(), 512, 256)
    assert layer.weight.shape == (256, 512)
    assert sum(tensor.untyped_storage().nbytes() for tensor in layer.parameters()) == 4


@torch.inference_mode()
def test_assigning_to_weight_ties_a_layer_even_in_a_quantised_model():
    kernels, table, x = quantising_kernels(), torch.randn(10, 8), torch.randn(3, 8)
    model = torch.nn.ModuleDict({"table": Embedding(kernels, 10, 8), "out": Linear(kernels, 8, 10)})
    model.ignores, model.task = (), "embed"
    with pytest.raises(InputError, match="cannot be tied to one that may be quantised"):
        Linear(kernels, 8, 10, tied_to=model.out.weight)

    model.out.weight = model.table.weight
    assignments, fit = match_tensors(model, {"table.weight": Stored("table.weight", (10, 8), loaded=table)})
    assert not fit.problems
    fill(assignments)
    pack_weights(model)
    torch.testing.assert_close(model.out(x), x @ table.T)
