"""Engines of many ranks, and a mix of requests that each must answer as one rank does."""

import random
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

import tritium
from support import HIDDEN, assert_oracle, assert_same, fixed, prompt_of
from tritium.kernels.distributed.collectives import Group

# The pool holds few of the requests at once, and the longest prompt is two chunks.
SMALL = {
    "device": "cpu",
    "page_size": 4,
    "max_total_tokens": 104,
    "chunked_prefill_size": 48,
    "max_running_requests": 8,
}
PROMPTS = [prompt_of(length, length) for length in (70, 3, 17, 33, 9, 5, 21, 12)]
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1]}


def loopback_group(store, size, rank, **options):
    """Join a gloo group whose ranks are threads of this process."""
    settings = dist.ProcessGroupGloo._Options()
    settings._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1")]
    settings._timeout = timedelta(seconds=60)
    return Group(rank, size, dist.ProcessGroupGloo(store, rank, size, settings), **options)


def is_running(pid):
    """A process whose parent has died may stay a zombie, where nothing reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def descendants(pid):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        if is_running(own := int(path.parent.name)):
            try:
                parents[own] = int(path.read_text().rpartition(") ")[2].split()[1])
            except OSError:
                continue
    found = [own for own, parent in parents.items() if parent == pid]
    for each in found:
        found += [own for own, parent in parents.items() if parent == each]
    return found


def assert_gone(pids, seconds=5):
    deadline = time.monotonic() + seconds
    while (left := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert pids and not left


def pids_of(engine):
    return [rank["pid"] for rank in engine.stats()["ranks"]]


@contextmanager
def ranked(path, **options):
    """It must end with balanced books, and leave no process."""
    with tritium.Engine(path, **SMALL | options) as engine:
        pids = pids_of(engine)
        yield engine
        stats = engine.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"] and not stats["compiles_after_start"]
    assert len(set(pids)) == len(pids) and not any(map(is_running, pids))


def varied(engine, has_experts):
    """Requests that use every kind of input, sampling and output, in one batch."""
    sampled = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0.9}
    params = [
        sampled | {"seed": 1, "top_k": 20},
        sampled | {"seed": 2, "top_p": 0.8, "frequency_penalty": 1.5, "logit_bias": {7: 3.0, 9: -float("inf")}},
        {"max_new_tokens": 12, "temperature": 0, "regex": "[a-f]{6}[0-9]{3}"},
        fixed(0),
        {"max_new_tokens": 9, "temperature": 0, "regex": "(yes|no)+"},
    ]
    asked = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [0, 263], "logprob_start_len": 1}
    asked |= {"return_hidden_states": True, "return_routed_experts": has_experts}
    embeds = torch.randn(51, HIDDEN, generator=torch.Generator().manual_seed(0))
    return [
        *engine.generate(None, params, input_ids=[prompt_of(n, 100 + n) for n in (50, 4, 11, 7, 2)], **asked),
        engine.generate(None, fixed(3), input_embeds=embeds, return_logprob=True),
    ]


@cache
def on_one_rank(path, has_experts):
    with tritium.Engine(path, **SMALL) as engine:
        return varied(engine, has_experts), engine.stats()["weight_bytes"]


def assert_survives_aborts(engine, path, seed=0):
    """Requests with shared prefixes come and go, and the cache is flushed, while steps are in flight."""
    rng, streams = random.Random(seed), {}
    for rid in map(str, range(24)):
        prompt = prompt_of(rng.randint(1, 60), rng.randrange(2))
        streams[rid] = (
            prompt,
            engine.generate(None, fixed(9), input_ids=prompt, rid=rid, return_logprob=True, stream=True),
        )
        time.sleep(rng.random() / 30)
        if (draw := rng.random()) < 0.4:
            engine.abort_request(rng.choice(list(streams)[-3:]))
        elif draw < 0.5:
            engine.flush_cache()
    results = [(prompt, list(stream)[-1]) for prompt, stream in streams.values()]
    for prompt, result in results:
        assert_oracle(path, prompt, result)
    assert any(result["output_ids"] for _, result in results)


def assert_answers(engine, path):
    """Under retraction, then with one request, which leaves any other group idle; then as one rank would."""
    for prompts in PROMPTS, PROMPTS[2:3]:
        results = engine.generate(None, fixed(24), input_ids=prompts, return_logprob=True, logprob_start_len=0)
        for prompt, result in zip(prompts, results, strict=True):
            assert_oracle(path, prompt, result)
    stats = engine.stats()
    assert stats["retractions"] and all(stats["steps_by_group"])
    has_experts = bool(stats["expert_load"])
    assert_same(varied(engine, has_experts), on_one_rank(path, has_experts)[0])
    return engine.stats()
