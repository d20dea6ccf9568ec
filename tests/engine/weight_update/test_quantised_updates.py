"""An updated quantised engine equals one that was started on the new weights, and transformers on their rounding."""

from functools import partial

import pytest
import torch

import tritium
from support import assert_oracle, fixed, prompt_of, reference, save_tiny
from support.quantised import MOE, SIZES, copy_with, projections, save_compressed, save_fp8, save_mxfp4, save_packed
from support.ranks import ranked
from support.torch_layers import TorchNormQwen3Moe, plug_in, trace_only
from support.updates import save_changed, save_trained, tensors_of, trained
from tritium.engine import builder
from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form
from tritium.kernels.native import library
from tritium.models.weights import blocks
from tritium.models.weights.rounding import quantise

PROMPT = prompt_of(21)
K_PROJ = "model.layers.0.self_attn.k_proj.weight"
EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"
FORMS = {"int8": Form("int8"), "fp8": Form("fp8"), "int4": Form("int4", 32)}
needs_native = pytest.mark.skipif(bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="C++ kernels")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """One layer has experts, and the other a dense MLP."""
    return save_tiny(tmp_path_factory.mktemp("old"), "Qwen3Moe", **SIZES, **MOE)


@pytest.fixture(scope="module")
def new(tmp_path_factory, old):
    return save_trained(tmp_path_factory.mktemp("new") / "model", old)


def start(path, **options):
    defaults = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "activation_dtype": "model"}
    return tritium.Engine(path, **defaults | options)


def ask(engine):
    return engine.generate(None, fixed(5), input_ids=PROMPT, return_logprob=True)


def logprobs(engine):
    return ask(engine)["meta_info"]["output_token_logprobs"]


def save_rounded(folder, path, kind):
    """Save the model with the values that quantising it at load gives."""
    weights = projections(tensors_of(path))
    return save_changed(folder, path, {name: quantise(w, FORMS[kind]).dequantise() for name, w in weights.items()})


@pytest.mark.parametrize("kind", FORMS)
def test_an_update_is_quantised_as_a_fresh_start_is(tmp_path, old, new, kind, monkeypatch):
    with start(old, quantization=kind) as engine, start(new, quantization=kind) as fresh:
        before, size = logprobs(engine), engine.stats()["weight_bytes"]
        monkeypatch.setattr(blocks, "_CHUNK_ELEMENTS", 1000)  # so that each weight takes several chunks
        engine.update_weights_from_disk(new)
        result = ask(engine)
        assert result["meta_info"]["output_token_logprobs"] == logprobs(fresh) != before
        assert_oracle(save_rounded(tmp_path / "rounded", new, kind), PROMPT, result)
        with pytest.raises(AssertionError):
            assert_oracle(new, PROMPT, result)

        # transformers' own tensors have the experts stacked.
        engine.update_weights_from_tensor(reference(old).state_dict())
        assert logprobs(engine) == before and engine.stats()["weight_bytes"] == size


def test_a_partial_update_keeps_the_other_rows_and_a_failed_one_all(tmp_path, old, new):
    tensors = tensors_of(new)
    changes = {name: tensors[name] for name in (K_PROJ, EXPERT)}
    with start(old, quantization="int4") as engine:
        before = logprobs(engine)
        for value, message in (torch.nan, f"{EXPERT} has NaN"), (torch.inf, f"{EXPERT}: it holds NaN or infinity"):
            spoilt = {name: each for name, each in tensors.items() if name != EXPERT}
            spoilt[EXPERT] = tensors[EXPERT].index_fill(0, torch.tensor(3), value)
            with pytest.raises(InputError, match=message):
                engine.update_weights_from_tensor(spoilt)
        with pytest.raises(InputError, match=r"is quantised \(fp8"):
            engine.update_weights_from_disk(save_fp8(tmp_path, new, None)[0])
        assert ask(engine)["meta_info"]["cached_tokens"] == 20
        engine.flush_cache()
        assert logprobs(engine) == before

        engine.update_weights_from_tensor(changes)
        changed = save_changed(tmp_path / "changed", old, changes)
        assert_oracle(save_rounded(tmp_path / "rounded", changed, "int4"), PROMPT, ask(engine))


@needs_native
def test_graphs_replay_on_the_new_codes_and_memory_is_released(tmp_path, old, new, monkeypatch):
    """The twin of a CUDA graph holds addresses, as that does."""
    monkeypatch.setattr(builder, "build_engine", partial(builder.build_engine, record=True))
    graphs = lambda: engine._loop.call(lambda core: list(core.runner.graphs.values())).result()  # noqa: E731
    changes = projections(tensors_of(new))
    changed = save_rounded(tmp_path / "rounded", save_changed(tmp_path / "changed", old, changes), "int8")
    with start(old, quantization="int8", max_running_requests=1, chunked_prefill_size=16) as engine:
        captured, replays = graphs(), engine.stats()["graph_replays"]
        engine.update_weights_from_tensor(changes)
        assert_oracle(changed, PROMPT, ask(engine))
        assert captured and graphs() == captured and engine.stats()["graph_replays"] > replays

        engine.release_memory_occupation()
        engine.resume_memory_occupation(["weights"])
        engine.update_weights_from_disk(new)
        engine.resume_memory_occupation()
        assert_oracle(save_rounded(tmp_path / "new", new, "int8"), PROMPT, ask(engine))
        assert not engine.stats()["compiles_after_start"]


def test_random_weights_are_replaced_by_a_trainers_broadcasts(tmp_path, old, new, pusher):
    with start(old, quantization="int4", load_format="dummy") as engine:
        engine.init_weights_update_group(**pusher.open_group())
        engine.update_weights_from_distributed(**pusher.push(new)), pusher.wait()
        assert_oracle(save_rounded(tmp_path / "rounded", new, "int4"), PROMPT, ask(engine))


def test_transposed_and_interleaved_experts(tmp_path):
    old = save_mxfp4(tmp_path)[1]
    new = save_trained(tmp_path / "new", old)
    with start(old, quantization="fp8") as engine, start(new, quantization="fp8") as fresh:
        assert logprobs(engine) != (expected := logprobs(fresh))
        engine.update_weights_from_disk(new)
        assert logprobs(engine) == expected


@needs_native
@pytest.mark.parametrize("tied", [False, True])
def test_a_16_bit_vocabulary_is_widened_for_values_that_need_it(tmp_path, tied):
    def save_halves(name, tensors):
        return copy_with(plain, tmp_path / name, {n: w.bfloat16() for n, w in tensors.items()}, dtype="bfloat16")

    def assert_serves(tensors, name):
        floats = copy_with(plain, tmp_path / name, {n: w.float() for n, w in tensors.items()})
        assert_oracle(save_rounded(tmp_path / f"{name} rounded", floats, "int8"), PROMPT, ask(engine))

    def dtype():
        return engine._loop.call(lambda core: core.runner.model.embed_tokens.weight.dtype).result()

    plain = save_tiny(tmp_path / "plain", tie_word_embeddings=tied, **SIZES)
    with start(save_halves("old", tensors_of(plain)), quantization="int8") as engine:
        engine.update_weights_from_disk(halves := save_halves("new", trained(plain)))
        assert dtype() == torch.bfloat16
        assert_serves(tensors_of(halves), "narrow")
        engine.update_weights_from_tensor(full := trained(plain, 2))
        assert dtype() == torch.float32
        assert_serves(full, "wide")


def test_a_quantised_checkpoint_is_replaced_by_one_of_its_format(tmp_path, old, new):
    first, second = (save_fp8(tmp_path / name, path, (16, 16)) for name, path in (("old", old), ("new", new)))
    with start(first[0]) as engine:
        for path, message in [
            (save_fp8(tmp_path / "other", new, (32, 32))[0], "fp8/32 .* has it quantised as fp8/16 .* cannot change"),
            (new, "is not quantised, and the model that is running is"),
        ]:
            with pytest.raises(InputError, match=message):
                engine.update_weights_from_disk(path)
        with pytest.raises(InputError, match=f"{K_PROJ} is unquantised, and the model that is running has it quant"):
            engine.update_weights_from_tensor({K_PROJ: tensors_of(new)[K_PROJ]})
        assert_oracle(first[1], PROMPT, ask(engine))
        engine.update_weights_from_disk(second[0])
        assert_oracle(second[1], PROMPT, ask(engine))


def test_a_fused_weight_in_two_formats_and_one_in_activation_order(tmp_path):
    plain = save_tiny(tmp_path / "plain", **SIZES)
    first, second = (
        save_compressed(tmp_path / name, path, "W4A16", ignore=["re:.*k_proj"], group_size=32)
        for name, path in (("old", plain), ("new", save_trained(tmp_path / "trained", plain)))
    )
    with start(first[0]) as engine:
        engine.update_weights_from_disk(second[0])
        assert_oracle(second[1], PROMPT, ask(engine))

    path, twin = save_packed(tmp_path / "gptq", "gptq-ordered")
    tensors, name = tensors_of(path), "model.layers.0.mlp.up_proj.g_idx"
    with start(path) as engine:
        with pytest.raises(InputError, match="activation order"):
            engine.update_weights_from_disk(save_changed(tmp_path / "other", path, {name: tensors[name].flip(0)}))
        engine.update_weights_from_disk(path)
        assert_oracle(twin, PROMPT, ask(engine))


def test_scales_of_the_kv_cache_refuse_an_update(tmp_path, old):
    path = save_fp8(tmp_path, old, None)[0]
    scaled = save_changed(tmp_path / "scaled", path, {"model.layers.0.self_attn.k_scale": torch.tensor(0.5)})
    for running, successor in (path, scaled), (scaled, path):
        with start(running, kv_cache_dtype="fp8") as engine, pytest.raises(InputError, match="folded into the norms"):
            engine.update_weights_from_disk(successor)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"ep_size": 2, "enable_eplb": True, "eplb_rebalance_num_iterations": 2}])
def test_ranks_quantise_their_shares(tmp_path, layout):
    """The second rank's columns of down_proj begin in the middle of a group of 32."""
    sizes = SIZES | MOE | {"intermediate_size": 96, "num_experts": 8}
    old = save_tiny(tmp_path / "old", "Qwen3Moe", **sizes)
    new = save_trained(tmp_path / "new", old)

    def rounded(path):
        return save_rounded(f"{path} rounded", path, "int4")

    options = {"quantization": "int4", "activation_dtype": "model", "load_format": "dummy"}
    with ranked(old, tp_size=2, **options, **layout) as engine:
        engine.update_weights_from_tensor(tensors_of(old))
        assert_oracle(rounded(old), PROMPT, ask(engine))
        assert not layout or engine.stats()["experts_moved"]
        engine.update_weights_from_disk(new)
        assert_oracle(rounded(new), PROMPT, ask(engine))


@pytest.mark.slow
def test_compiled_layers_take_the_new_codes_without_compiling_again(tmp_path, old, new, monkeypatch):
    plug_in(monkeypatch, TorchNormQwen3Moe, "Qwen3MoeForCausalLM")
    trace_only(monkeypatch)
    options = {"enable_torch_compile": True, "max_running_requests": 1, "chunked_prefill_size": 32}
    with start(old, quantization="int8", **options) as engine:
        engine.update_weights_from_disk(new)
        assert_oracle(save_rounded(tmp_path / "rounded", new, "int8"), PROMPT, ask(engine))
        assert engine.stats()["compiled_layers"] and not engine.stats()["compiles_after_start"]
