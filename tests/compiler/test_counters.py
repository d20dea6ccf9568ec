"""What a steady decode step costs, counted exactly."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import Bench, fixed, prompt_of, save_tiny
from tritium.batch.limits import Limits
from tritium.batch.lowering import Lowering
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.tables import Shape
from tritium.compiler.streams import HostEvent
from tritium.kernels.dispatch import Kernels
from tritium.kernels.launch import divert


class Operations(TorchDispatchMode):
    """Ops that do work: views and the custom ops, whose launches are counted apart, are left out."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.namespace == "aten":
            self.names[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def test_a_steady_decode_step_is_one_copy_in_one_replay_one_copy_out_and_no_stall(tiny, monkeypatch):
    bench, counts = Bench(tiny, kernel_backend="triton"), Counter()
    bench.stream.random.choice = lambda options: 0  # nothing runs before the host waits
    for length in (3, 6, 9):
        bench.submit(prompt_of(length), fixed(20, temperature=0.8, frequency_penalty=1), return_logprob=False)
    for _ in range(3):
        bench.step()

    copy, wait = bench.stream.copy, HostEvent.synchronize
    monkeypatch.setattr(bench.stream, "copy", lambda *pair: (counts.update(["in"]), copy(*pair)))
    # A wait stalls the device only if no later step is queued behind it.
    monkeypatch.setattr(
        HostEvent, "synchronize", lambda event: (wait(event), counts.update(stalls=not bench.stream.queue))
    )
    replays = bench.core.runner.replays
    with torch.inference_mode(), Operations() as outside:
        for _ in range(5):  # each request crosses a page edge
            bench.core.step()
    assert (counts["in"], bench.core.runner.replays - replays, counts["stalls"]) == (5, 5, 0)
    assert outside.names == {"copy_": 10}


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_a_layer_launches_at_most_ten_kernels(tmp_path, family):
    def launched(layers):
        path = save_tiny(tmp_path / str(layers), family, num_hidden_layers=layers)
        runner, kernels = Bench(path, kernel_backend="triton", disable_cuda_graph=True).core.runner, []
        with torch.inference_mode(), Operations() as operations, divert(kernels.append):
            runner._forward(Shape(1, 1, True))
        return Counter(launch.name for launch in kernels) + operations.names

    layer = launched(2) - launched(1)
    assert layer["_merge_splits"] == 1 and layer.total() == 10, layer


def host_calls(requests, prompt_len=20):
    """Python and C calls to plan, pack and settle 16 decode steps."""
    limits = Limits(rows=256, max_len=4096, chunk=1 << 20, page_size=16, vocab_size=300)
    scheduler, lowering = Scheduler(limits, 1 << 14), Lowering(limits, Kernels(torch.device("cpu"), torch.float32), [])
    for i in range(requests):
        scheduler.add(Request(np.full(prompt_len + i % 16, i, np.int32), SamplingParams(max_new_tokens=99)))
    words, sampled, calls = lowering.packet.numpy(), np.zeros(requests, np.int32), Counter()
    scheduler.settle(scheduler.plan(), sampled)
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    for _ in range(16):
        lowering.pack(plan := scheduler.plan(), words)
        assert not list(lowering.uploads(plan))
        scheduler.settle(plan, sampled)
    sys.setprofile(None)
    return calls["call"] + calls["c_call"]


def test_the_host_makes_no_more_calls_for_more_or_longer_requests():
    assert host_calls(256) == host_calls(8) == host_calls(8, prompt_len=2000) > 0
