"""A rank opens each file once, and reads only its share, ahead of time and in bounded memory."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import save_tiny
from support.loading import load_rank, recorded_reads
from support.quantised import MOE, SIZES, save_compressed, save_fp8, save_mxfp4, save_packed
from tritium.engine.worker import startup
from tritium.models.loading import loader, tensor_file
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors
from tritium.models.loading.read_ahead import PIECES_AHEAD, ReadAhead
from tritium.models.loading.stored import stored_tensors
from tritium.models.weights.blocks import MatrixPart

CPU = torch.device("cpu")
ALL = slice(None)


def saved(folder, tensors):
    save_file(tensors, folder / "tensors.safetensors", {"format": "pt"})
    return {tensor.name: tensor for tensor in stored_tensors([folder / "tensors.safetensors"])}


@pytest.mark.parametrize("piece_bytes", [24, 1000, 1 << 22])
def test_every_region_has_the_values_that_safetensors_wrote(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", piece_bytes)
    values = torch.rand(5, 21, 13, generator=torch.Generator().manual_seed(0)) * 100
    dtypes = torch.bfloat16, torch.float64, torch.int32, torch.uint8, torch.float8_e4m3fn
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    stored = saved(tmp_path, tensors | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)})
    regions = [(), (slice(1, 3),), (ALL, slice(4, 99)), (slice(4, 5), ALL, slice(3, 9)), (ALL, slice(1, None, 2))]
    for name, tensor in tensors.items():
        for region in [*regions, (slice(2, 2),)]:
            assert stored[name].raw(region).dtype == tensor.dtype
            assert torch.equal(stored[name].raw(region).double(), tensor[region].double())
    assert stored["scalar"].raw().item() == 2.5 and stored["empty"].raw().shape == (0, 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [3]}, "has 8 bytes, but its shape and dtype need 12"),
        ({"shape": [-2, -1]}, "has the shape"),
        ({"data_offsets": [4, 12]}, "overlap or leave a gap"),
        ({"shape": [4], "data_offsets": [0, 16]}, "describes 16 bytes of tensors, and it has 8"),
        ({"dtype": "C64"}, "has the dtype C64, which is not supported"),
    ],
)
def test_a_header_that_does_not_fit_its_file_is_refused(tmp_path, fields, message):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(tritium.InputError, match=message):
        next(stored_tensors([path])).raw()


@pytest.mark.parametrize("region", [(), (ALL, slice(0, 4))])
def test_a_file_that_shrinks_after_it_was_opened_is_named_in_the_error(tmp_path, region):
    (extent,) = saved(tmp_path, {"x": torch.ones(64, 64)})["x"].extents(region)
    os.truncate(tmp_path / "tensors.safetensors", 1000)
    with pytest.raises(tritium.InputError, match=r"tensors\.safetensors"), ReadAhead([extent], CPU) as reader:
        reader.take(extent)


def test_reading_stays_a_bounded_number_of_pieces_ahead(tmp_path, monkeypatch):
    tensors = {f"{number:02}": torch.full((4,), number) for number in range(3 * PIECES_AHEAD)}
    extents = [tensor.extent for tensor in saved(tmp_path, tensors).values()]
    started, allocate = [], ReadAhead._allocate
    monkeypatch.setattr(ReadAhead, "_allocate", lambda own, extent: started.append(extent) or allocate(own, extent))
    with recorded_reads() as reads, ReadAhead(extents, CPU) as reader:
        assert reader.take(extents[0]).tolist() == [0] * 4
        assert reader.take(extents[-1]).tolist() == [len(extents) - 1] * 4  # out of turn
        assert reader.take(extents[1]).tolist() == [1] * 4
    assert len(started) == 2 + PIECES_AHEAD and len(reads.on_the_spot) == 1


def resident_mib(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) >> 10


@pytest.mark.parametrize("region", [(), (ALL, slice(0, 512))], ids=["whole", "columns"])
def test_what_has_been_read_does_not_pile_up_in_memory(tmp_path, region):
    tensors = saved(tmp_path, {f"{number:02}": torch.full((256, 1024), float(number)) for number in range(96)})
    plan = [tensor.extents(region)[0] for tensor in tensors.values()]  # of up to 1 MiB each
    before = resident_mib("VmRSS")
    with ReadAhead(plan, CPU) as reader:
        for number, extent in enumerate(plan):
            assert reader.take(extent)[-1, -1] == number
            assert resident_mib("VmRSS") - before < 2 * PIECES_AHEAD


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}])
def test_each_file_is_opened_once_read_once_by_other_threads_and_closed(tmp_path, options):
    path = Path(save_tiny(tmp_path, "Qwen3Moe", shard_size="200KB", **SIZES, **MOE))
    files = sorted(path.glob("*.safetensors"))
    _, reads = load_rank(path, **options)
    assert len(files) > 2 and reads.opened == [file.name for file in files]
    assert sum(reads.ahead) == sum(tensor.nbytes for file in files for tensor in load_file(file).values())
    assert not reads.on_the_spot
    open_files = {os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")}
    assert not open_files & {str(file.resolve()) for file in files}


@pytest.mark.parametrize("phase", ["loading", "warm-up"])
def test_weights_that_are_replaced_during_the_start_are_refused(tmp_path, monkeypatch, phase):
    """After loading it matters only to stored pages, which are named after the files as they are at the end."""
    weights = Path(save_tiny(tmp_path / "model", **SIZES), "model.safetensors")
    module, name = (loader, "fill") if phase == "loading" else (startup, "_warm_up")
    run_phase = getattr(module, name)

    def replace_and_run(*arguments, **keywords):
        os.replace(shutil.copy(weights, tmp_path / "next"), weights)
        run_phase(*arguments, **keywords)

    monkeypatch.setattr(module, name, replace_and_run)
    storage = {"enable_hierarchical_cache": True, "hicache_storage_url": tmp_path / "pages"}
    options = storage if phase == "warm-up" else {}
    with pytest.raises(tritium.InputError, match=r"changed while they were read: model\.safetensors"):
        tritium.Engine(weights.parent, device="cpu", max_total_tokens=256, **options)


def compressed(preset, **changes):
    return lambda folder: save_compressed(folder, save_tiny(folder / "plain", **SIZES), preset, **changes)


def fp8_experts(folder):
    return save_fp8(folder, save_tiny(folder / "plain", "Qwen3Moe", **SIZES, **MOE), (16, 16))


FORMATS = {
    "awq": lambda folder: save_packed(folder, "awq"),
    "gptq": lambda folder: save_packed(folder, "gptq"),
    "gptq-8": lambda folder: save_packed(folder, "gptq-8"),
    "fp8 by tensor": compressed("FP8"),
    "fp8 by block": fp8_experts,
    "int4 with zeros": compressed("W4A16_ASYM", group_size=32),
    "int8 with zeros": compressed("W8A16", strategy="group", group_size=32, symmetric=False),
    "nvfp4": compressed("NVFP4A16"),
    "stacked mxfp4": save_mxfp4,
}


@pytest.fixture(scope="module", params=FORMATS)
def quantised(request, tmp_path_factory):
    """A quantised checkpoint, and its twin with the values that the format's own library decodes."""
    return FORMATS[request.param](tmp_path_factory.mktemp("quantised"))


def test_any_part_of_a_quantised_weight_is_that_part_of_the_whole(quantised):
    path, twin = quantised
    floats = load_file(Path(twin, "model.safetensors"))
    tensor = next(each for each in checkpoint_tensors(Checkpoint(path)) if each.quantised and "down_proj" in each.name)
    expert = 2 if len(tensor.shape) == 3 else None
    expected = floats[tensor.name][expert].t() if tensor.transposed else floats[tensor.name]
    whole = tensor.read_matrix(MatrixPart(expert, ALL, ALL), CPU)
    values = whole.dequantise()
    is_nvfp4 = whole.output_scales is not None  # which compressed-tensors decodes to bfloat16
    torch.testing.assert_close(values, expected, rtol=2**-8 if is_nvfp4 else 1e-6, atol=0)
    for rows in ALL, slice(32, 64), slice(5, 19):
        for columns in ALL, slice(32, 64), slice(0, 16), slice(24, 42), slice(-2, None):
            part = tensor.read_matrix(MatrixPart(expert, rows, columns), CPU)
            cut = whole.select_rows(rows).select_columns(columns)
            assert (part.form, part.scales.dtype, part.activations) == (cut.form, cut.scales.dtype, cut.activations)
            assert torch.equal(part.dequantise(), values[rows, columns])


def test_two_ranks_together_read_the_quantised_tensors_once(quantised):
    path, _ = quantised
    tensors = load_file(Path(path, "model.safetensors"))
    total = sum(tensor.nbytes for tensor in tensors.values())
    projections = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj" in name)
    num_bytes = 0
    for rank in range(2):
        _, reads = load_rank(path, rank, 2)
        assert reads.opened == ["model.safetensors"]
        assert sum(reads.on_the_spot) < 0.01 * total  # the weights' shapes, and GPTQ's unused biases
        num_bytes += reads.nbytes
    # Both ranks need the norms, the routers, some biases, and any scales that serve a whole row.
    assert total <= num_bytes < total + 0.2 * projections


def test_ranks_cannot_split_the_inputs_of_a_weight_in_activation_order(tmp_path):
    path, _ = save_packed(tmp_path, "gptq-ordered")
    with pytest.raises(tritium.InputError, match="cannot split a weight in activation order"):
        load_rank(path, 1, 2)
