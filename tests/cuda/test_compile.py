"""torch.compile on a GPU: Inductor's Triton kernels in our CUDA graphs, and the check of both at start."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import standin_cuda
import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.torch_layers import TorchLlama, plug_in, trace_only
from tritium.batch.tables import Shape
from tritium.compiler import regional
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.runtime.launch import observe
from tritium.kernels.runtime.registry import bindings
from tritium.models.fallback.model import Fallback

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "float32", "max_total_tokens": 64, "max_running_requests": 2, "chunked_prefill_size": 16}
FALLBACK = SMALL | {"model_impl": "transformers"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def generate(engine, path):
    """Check two prompts against transformers, and return the engine's statistics."""
    prompts = [prompt_of(19), prompt_of(3, 1)]
    results = engine.generate(input_ids=prompts, sampling_params=[fixed(3), fixed(2)], return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    return engine.stats()


class LaunchLog(TorchDispatchMode):
    """Lists the kernels that compiled layers launch: Inductor's, torch's and tritium's."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = None  # a list while a step is being logged
        monkeypatch.setattr(regional, "within_recording", self.watching)

    def watching(self, compiled):
        def call(*args):
            if self.names is None:
                return compiled(*args)
            with self, observe(lambda launch, _: self.names.append(launch.name)):
                return compiled(*args)

        return call

    def of_one_step(self, engine, shape):
        """Return the names of the launches in all layers of a step."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        def noting(kernel, *args, run=CachingAutotuner.run, **keywords):
            self.names.append(kernel.inductor_meta["kernel_name"])
            return run(kernel, *args, **keywords)

        self.names = []
        with patch.object(CachingAutotuner, "run", noting):
            engine._loop.call(lambda core: WarmUp(core.runner).dry_run(shape)).result()
        return self.names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "tritium":
            with self:
                return bindings[args[-1]].run(*args[:-1])
        with self:
            if (outputs := function.decompose(*args, **kwargs or {})) is not NotImplemented:
                return outputs
        if not function.is_view and "empty" not in name and name != "_unsafe_view":
            self.names.append(name)
        return function(*args, **kwargs or {})


def test_a_plugins_torch_code_is_compiled_and_captured(tiny, monkeypatch):
    plug_in(monkeypatch, TorchLlama)
    with tritium.Engine(tiny, enable_torch_compile=True, **SMALL) as engine:
        stats = generate(engine, tiny)
    assert stats["compiled_layers"] == 2 and stats["compiles_after_start"] == 0
    assert stats["graph_replays"] == stats["steps"]


@pytest.mark.parametrize(("family", "max_launches"), [("Llama", 14), ("Qwen3Moe", 20)])
def test_the_fallback_is_compiled_and_captured_by_default(tmp_path, monkeypatch, family, max_launches):
    path = save_tiny(tmp_path, family, **EXPERTS if family == "Qwen3Moe" else {})
    log = LaunchLog(monkeypatch)
    with tritium.Engine(path, **FALLBACK) as engine:
        stats = generate(engine, path)
        steps = [log.of_one_step(engine, Shape(size, size, uniform=True)) for size in (1, 2)]
    assert stats["compiled_layers"] == 2 and stats["compile_seconds"] > 0 and stats["compiles_after_start"] == 0
    assert stats["graph_replays"] == stats["steps"]
    for launches in steps:
        print(f"{len(launches) / 2:g} launches in a layer of {family}:", *launches[len(launches) // 2 :], sep="\n  ")
        assert any(name.startswith("triton_") for name in launches)
        assert len(launches) <= 2 * max_launches


def test_the_fallback_keeps_its_graphs_with_compiling_turned_off(tiny):
    with tritium.Engine(tiny, enable_torch_compile=False, **FALLBACK) as engine:
        stats = generate(engine, tiny)
    assert stats["compiled_layers"] == stats["compile_seconds"] == 0
    assert stats["graph_replays"] == stats["steps"]


def wrong_values(monkeypatch):
    trace_only(monkeypatch, lambda graph, inputs: lambda *args: [output * 1.01 for output in graph(*args)])


def value_baked_into_the_graph(monkeypatch):
    """The embedding reads the step's ids only outside a capture, as code that caches them on the host would."""
    embed = Fallback.embed

    def embed_stale_ids(model, step):
        is_capturing = torch.cuda.is_current_stream_capturing()
        return embed(model, step._replace(input_ids=torch.zeros_like(step.input_ids)) if is_capturing else step)

    monkeypatch.setattr(Fallback, "embed", embed_stale_ids)


def host_read(monkeypatch):
    finish = Fallback.finish
    monkeypatch.setattr(Fallback, "finish", lambda model, carry: (carry[0][0, 0].item(), finish(model, carry))[1])


def host_read_in_decode(monkeypatch):
    """The trial step is a prefill, so this fault shows only when the engine's own graphs are captured."""
    embed = Fallback.embed

    def read_and_embed(model, step):
        if step.uniform:
            step.positions[0, 0].item()
        return embed(model, step)

    monkeypatch.setattr(Fallback, "embed", read_and_embed)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (wrong_values, "compiled TracedLayer differs from the eager one by 1.00%"),
        (value_baked_into_the_graph, "a captured step differs from the eager one"),
        (host_read, "a trial step failed"),
        (host_read_in_decode, "capturing its graphs failed"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_at_start_is_reported_and_the_fallback_runs_eagerly(tiny, monkeypatch, caplog, plant, message):
    trace_only(monkeypatch)
    plant(monkeypatch)
    with tritium.Engine(tiny, **FALLBACK) as engine:
        if standin_cuda.is_active():
            standin_cuda.take_faults()  # the driver has refused the planted read
        stats = generate(engine, tiny)
    assert f"the model runs eagerly, without torch.compile or graphs: {message}" in caplog.text
    assert stats["compiled_layers"] == stats["graph_replays"] == stats["compiles_after_start"] == 0
