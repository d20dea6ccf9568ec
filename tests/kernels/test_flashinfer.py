"""FlashInfer needs a GPU to run. Here a stand-in takes the signatures of the installed release and its layout rules."""

import ast
import inspect
import math
import sys
from importlib.metadata import PackageNotFoundError, distribution
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support_latent import save_deepseek
from tritium import InputError
from tritium.kernels.attention import attention, attention_sample
from tritium.kernels.binding import Binding
from tritium.kernels.catalog import ops
from tritium.kernels.latent import latent_attention, latent_sample
from tritium.kernels.registry import Inputs
from tritium.kernels.target import INTERPRETER
from tritium.perf.check_ops import bound_call


def signatures(module, name):
    try:
        source = distribution("flashinfer-python").locate_file(f"flashinfer/{module}.py").read_text()
    except PackageNotFoundError:
        pytest.skip("flashinfer-python is not installed")
    (wrapper,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    found = {}
    for method in (node for node in wrapper.body if isinstance(node, ast.FunctionDef)):
        for argument in (node for node in ast.walk(method.args) if isinstance(node, ast.arg)):
            argument.annotation = None
        found[method.name] = inspect.signature(eval(f"lambda {ast.unparse(method.args)}: 0", {"torch": torch}))
    # Where `plan` only forwards its keywords, the names that count are those of the function behind it.
    return found | {"plan": found.get("_plan_impl", found["plan"])}


def stand_in(module, name):
    real = signatures(module, name)

    def bind(method, args, kwargs):
        bound = real[method].bind(None, *args, **kwargs)
        bound.apply_defaults()
        return {key.removeprefix("paged_kv_"): value for key, value in bound.arguments.items()}

    class Wrapper:
        def __init__(self, *args, **kwargs):
            self.made = bind("__init__", args, kwargs)
            assert self.made["kv_layout"] == "NHD"

        def plan(self, *args, **kwargs):
            self.planned = plan = bind("plan", args, kwargs)
            assert {plan[key].dtype for key in ("indptr", "indices", "last_page_len")} == {torch.int32}
            assert 1 <= plan["last_page_len"].min() <= plan["last_page_len"].max() <= plan["page_size"]
            if self.made["use_cuda_graph"]:
                assert len(plan["last_page_len"]) == len(self.made["last_page_len_buffer"])
                assert len(plan["indptr"]) == len(self.made["indptr_buffer"])
                assert len(plan["indices"]) <= len(self.made["indices_buffer"])

        def run(self, *args, **kwargs):
            call, plan = bind("run", args, kwargs), self.planned
            q, (keys, values) = call["q"], call["cache"]
            starts = plan["qo_indptr"].tolist() if "qo_indptr" in plan else range(len(plan["indptr"]))
            assert q.shape == (starts[-1], plan["num_qo_heads"], plan.get("head_dim") or plan["head_dim_qk"])
            assert keys.shape[1:3] == (plan["page_size"], plan["num_kv_heads"])
            assert q.dtype == plan["q_data_type"] == plan["kv_data_type"]
            out = torch.empty_like(q) if call["out"] is None else call["out"]
            for (start, stop), (low, high), last in zip(
                pairwise(starts), pairwise(plan["indptr"]), plan["last_page_len"], strict=True
            ):
                length = (high - low - 1) * plan["page_size"] + last
                k, v = (
                    cache[plan["indices"][low:high]].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values)
                )
                mask = torch.ones(stop - start, length).tril(length - stop + start) > 0 if plan.get("causal") else None
                out[start:stop] = torch.nn.functional.scaled_dot_product_attention(
                    q[start:stop].transpose(0, 1), k, v, mask, scale=plan["sm_scale"], enable_gqa=True
                ).transpose(0, 1)
            return out

    return Wrapper


@pytest.fixture
def implementation(monkeypatch):
    names = {"prefill": "BatchPrefillWithPagedKVCacheWrapper", "decode": "BatchDecodeWithPagedKVCacheWrapper"}
    library = SimpleNamespace(__spec__=None, **{name: stand_in(module, name) for module, name in names.items()})
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    real = ops["attention"].implementations["flashinfer"]
    monkeypatch.setitem(vars(real), "unsupported", lambda device, dtype: None)
    return real


@pytest.mark.parametrize(("query_lens", "seq_lens"), [([1, 1, 1], [1, 16, 17]), ([1, 20, 5], [9, 20, 32])])
def test_calls_fit_the_real_signatures_and_give_the_reference(implementation, query_lens, seq_lens):
    make = Inputs(torch.device("cpu"), torch.float32, full_size=False)
    sample = attention_sample(make, query_lens, seq_lens, (4, 2, 16, 4), padding=2)
    got = bound_call(Binding(attention, implementation, INTERPRETER), sample)()
    torch.testing.assert_close(got, attention(*sample.args))


@pytest.mark.parametrize(("graphs", "wrappers"), [(True, 5), (False, 1)])
def test_an_engine_plans_each_step_from_the_hosts_tables(implementation, tiny, graphs, wrappers):
    bench = Bench(tiny, record=graphs, attention_backend="flashinfer", chunked_prefill_size=16, max_total_tokens=64)
    prompts = [prompt_of(length, length) for length in (21, 4, 9)]
    for prompt, result in zip(prompts, bench.run(prompts, fixed(14)), strict=True):
        assert_oracle(tiny, prompt, result)
    assert bench.core.stats()["kernels"]["attention"] == "flashinfer"
    (binding,) = (each for each in bench.core.runner.kernels.bound.values() if each.op is attention)
    assert len(binding.functions["flashinfer"].wrappers) == wrappers


class LatentWrapper:
    real = None

    def bind(self, method, args, kwargs):
        bound = self.real[method].bind(None, *args, **kwargs)
        bound.apply_defaults()
        return SimpleNamespace(**bound.arguments)

    def __init__(self, *args, **kwargs):
        self.made = self.bind("__init__", args, kwargs)

    def plan(self, *args, **kwargs):
        self.planned = plan = self.bind("plan", args, kwargs)
        for name in ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"):
            given, buffer = getattr(plan, name), getattr(self.made, name)
            assert given.dtype == torch.int32
            if self.made.use_cuda_graph:
                assert len(given) <= len(buffer) if name == "kv_indices" else len(given) == len(buffer)
        assert torch.equal(plan.kv_indptr.diff(), (plan.kv_len_arr + plan.page_size - 1) // plan.page_size)

    def run(self, *args, **kwargs):
        call, plan = self.bind("run", args, kwargs), self.planned
        assert call.q_nope.shape == call.out.shape == (plan.qo_indptr[-1], plan.num_heads, plan.head_dim_ckv)
        assert call.kpe_cache.shape[1:] == (plan.page_size, plan.head_dim_kpe) and call.lse.dtype == torch.float32
        assert call.q_pe.dtype == plan.q_data_type == plan.kv_data_type and call.return_lse
        spans = zip(pairwise(plan.qo_indptr), pairwise(plan.kv_indptr), plan.kv_len_arr.tolist(), strict=True)
        for (start, stop), (low, high), length in spans:
            pages = plan.kv_indices[low:high]
            latents, keys = (cache[pages].flatten(0, 1)[:length] for cache in (call.ckv_cache, call.kpe_cache))
            scores = (call.q_nope[start:stop] @ latents.T + call.q_pe[start:stop] @ keys.T) * plan.sm_scale
            if plan.causal:
                scores += torch.full((stop - start, length), -torch.inf).triu(length - stop + start + 1)[:, None]
            call.out[start:stop] = scores.softmax(-1) @ latents
            call.lse[start:stop] = scores.logsumexp(-1) / (1 if call.return_lse_base_on_e else math.log(2))
        return call.out, call.lse


@pytest.fixture
def latent_implementation(monkeypatch):
    monkeypatch.setattr(LatentWrapper, "real", signatures("mla/_core", "BatchMLAPagedAttentionWrapper"))
    library = SimpleNamespace(__spec__=None, BatchMLAPagedAttentionWrapper=LatentWrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    real = ops["latent_attention"].implementations["flashinfer"]
    monkeypatch.setitem(vars(real), "unsupported", lambda device, dtype: None)
    return real


@pytest.mark.parametrize(("query_lens", "seq_lens"), [([1, 1, 1], [1, 16, 17]), ([1, 20, 5], [9, 20, 32])])
def test_mla_calls_fit_the_real_signatures_and_give_the_reference(latent_implementation, query_lens, seq_lens):
    make = Inputs(torch.device("cpu"), torch.float32, full_size=False)
    sample = latent_sample(make, query_lens, seq_lens, (2, 576, 512, 4), padding=2)
    got = bound_call(Binding(latent_attention, latent_implementation, INTERPRETER), sample)()
    torch.testing.assert_close(got, latent_attention(*sample.args))


def test_an_engine_plans_mla_for_the_requests_that_it_does_not_expand(latent_implementation, tmp_path):
    path = save_deepseek(tmp_path, kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64)
    bench = Bench(path, attention_backend="flashinfer", chunked_prefill_size=24, max_total_tokens=96)
    prompts = [prompt_of(length, length) for length in (4, 9, 60)]
    for prompt, result in zip(prompts, bench.run(prompts, fixed(8)), strict=True):
        assert_oracle(path, prompt, result)
    chosen = bench.core.stats()["kernels"]
    assert (chosen["latent_attention"], chosen["expanded_attention"]) == ("flashinfer", "torch")


def test_mla_of_other_sizes_is_refused_at_start(latent_implementation, tmp_path):
    with pytest.raises(InputError, match=r"FlashInfer needs a latent .* got \(32, 8\)"):
        Bench(save_deepseek(tmp_path), record=True, attention_backend="flashinfer")
