"""FlashInfer needs a GPU to run. Here a stand-in takes the signatures of the installed release and its layout rules."""

import ast
import inspect
import sys
from importlib.metadata import PackageNotFoundError, distribution
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from tritium.kernels.attention import attention, attention_sample
from tritium.kernels.binding import Binding
from tritium.kernels.catalog import ops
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
