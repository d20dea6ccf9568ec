"""Weights reach a GPU through a few pinned buffers, each refilled only after the GPU has taken its piece."""

import pytest
import torch
from safetensors.torch import save_file

from support.loading import load_rank, recorded_reads
from support.quantised import save_packed
from tritium.models.loading import tensor_file
from tritium.models.loading.read_ahead import NUM_PINNED_BUFFERS, ReadAhead
from tritium.models.loading.stored import stored_tensors

pytestmark = pytest.mark.gpu


def test_tensors_of_many_pieces_pass_through_a_few_buffers(tmp_path, monkeypatch, cuda_stream):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 1024)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(200, 64, generator=generator) for name in "abc"}
    save_file(tensors, tmp_path / "tensors.safetensors")
    regions = {"a": (), "b": (slice(None), slice(16, 48)), "c": (slice(100, 200),)}
    plan = {each.name: each.extents(regions[each.name])[0] for each in stored_tensors(tmp_path.glob("*.safetensors"))}
    with recorded_reads() as reads, ReadAhead(plan.values(), torch.device("cuda")) as reader:
        taken = {name: reader.take(extent) for name, extent in plan.items()}
    for name, values in taken.items():
        assert values.is_cuda and torch.equal(values.cpu(), tensors[name][regions[name]])
    assert len(reads.ahead) == 125 and len(reads.addresses) == NUM_PINNED_BUFFERS and not reads.on_the_spot


def test_a_rank_loads_the_same_quantised_share_as_on_a_cpu(tmp_path, cuda_stream):
    path, _ = save_packed(tmp_path, "awq")
    on_cpu, cpu_reads = load_rank(path, 1, 2)
    on_gpu, gpu_reads = load_rank(path, 1, 2, "cuda")
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), rtol=0, atol=0, check_device=False)
    assert sum(gpu_reads.ahead) == cpu_reads.nbytes and not gpu_reads.on_the_spot
