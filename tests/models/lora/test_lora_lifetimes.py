"""Slots, names and cached pages, as adapters come and go."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from support import Bench, fixed, prompt_of
from support.lora import PROMPTS, assert_peft
from tritium import InputError
from tritium.batch.params import SamplingParams
from tritium.batch.request import ADAPTER, LoRAWeights, Request
from tritium.engine.core.stages.adapters import AdapterSlots, AdapterStage

LATER = {"enable_lora": True, "max_lora_rank": 18}


def test_a_request_outlives_its_adapters_name_and_files(tiny, folders, tmp_path):
    bench, own = Bench(tiny, **LATER, max_loras_per_batch=1), tmp_path / "own"
    adapters = bench.input_processor.adapters
    adapters.load("mine", shutil.copytree(folders["all"], own))
    running = bench.submit(PROMPTS[0], fixed(12), lora_path="mine")
    for _ in range(4):
        bench.step()
    adapters.unload("mine")
    with pytest.raises(InputError, match="unknown adapter in lora_path: 'mine'; none is loaded"):
        bench.submit(PROMPTS[0], fixed(4), lora_path="mine")
    adapters.load("mine", shutil.copytree(folders["patterns"], own, dirs_exist_ok=True))
    waiting = bench.submit(PROMPTS[0], fixed(4), lora_path="mine")
    adapters.unload("mine")
    shutil.copytree(folders["late"], own, dirs_exist_ok=True)
    bench.finish()
    assert_peft(tiny, folders["all"], PROMPTS[0], bench.results[running])
    assert_peft(tiny, folders["patterns"], PROMPTS[0], bench.results[waiting])


def test_pages_in_every_tier_follow_the_content_and_not_the_name(tiny, folders, tmp_path):
    storage = {"enable_hierarchical_cache": True, "hicache_storage_url": tmp_path, "hicache_prefetch_threshold": 0}

    def cached(bench, name, kind):
        (result,) = bench.run(PROMPTS[:1], fixed(2), lora_path=name)
        assert_peft(tiny, folders.get(kind), PROMPTS[0], result)
        return result["meta_info"]["cached_tokens"]

    first = Bench(tiny, lora_paths={"a": folders["all"], "b": folders["all"]}, **storage)
    assert [cached(first, *each) for each in (("a", "all"), ("b", "all"))] == [0, 36]
    first.input_processor.adapters.unload("a")
    first.input_processor.adapters.load("a", shutil.copytree(folders["all"], tmp_path / "rescaled"))
    assert cached(first, "a", "all") == 36
    config = tmp_path / "rescaled" / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 6', '"lora_alpha": 7'))
    first.input_processor.adapters.load("c", config.parent)
    assert first.run(PROMPTS[:1], fixed(2), lora_path="c")[0]["meta_info"]["cached_tokens"] == 0
    first.core.close()

    second = Bench(tiny, lora_paths={"a": folders["late"], "z": folders["all"]}, **storage)
    assert [cached(second, *each) for each in (("a", "late"), (None, None), ("z", "all"))] == [0, 0, 36]
    second.core.close()


@pytest.mark.parametrize("options", [{}, {"enable_pdmux": True}], ids=str)
def test_slots_change_hands_under_aborts_with_steps_in_flight(tiny, folders, options):
    rng, jobs = random.Random(0), {}
    bench = Bench(tiny, lora_paths=folders, max_loras_per_batch=1, chunked_prefill_size=16, **options)
    for _ in range(120):
        if rng.random() < 0.5:
            name, prompt = rng.choice([*folders, None]), prompt_of(rng.randint(1, 30))  # all share a prefix
            jobs[bench.submit(prompt, fixed(rng.randint(3, 6)), lora_path=name)] = name, prompt
        if rng.random() < 0.15 and bench.core.jobs:
            bench.core.abort([rng.choice([*bench.core.jobs.values()][:3])], "enough")
        bench.step()
    bench.finish()
    whole = [job for job in jobs if bench.results[job]["meta_info"]["finish_reason"]["type"] == "length"]
    assert 10 < len(whole) < len(jobs) - 5
    for job in whole:
        assert_peft(tiny, folders.get(jobs[job][0]), jobs[job][1], bench.results[job])


def request_for(adapter):
    return Request(
        np.zeros(1), SamplingParams(), lora_weights=None if adapter is None else LoRAWeights(bytes([adapter]), {})
    )


def submit(stage, request):
    """The requests that pass the stage at once."""
    return [request] if stage.add(SimpleNamespace(request=request)) else []


def poll(stage):
    return [outcome.request for outcome in stage.poll()]


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_busy_adapters_starve_no_other(slots):
    """Each request runs for five steps, and the first adapters get a new one at every step."""
    rng, arrived, entered = random.Random(slots), {}, {}
    stage = AdapterStage(AdapterSlots(slots))
    for now in range(400):
        for adapter in [*range(slots), None, *[rng.randrange(slots, 6)] * (now % 7 == 0)] if now < 300 else ():
            arrived[request := request_for(adapter)] = now
            entered |= dict.fromkeys(submit(stage, request), now)
        entered |= dict.fromkeys(poll(stage), now)
        running = [each for each, since in entered.items() if since + 5 >= now and each.lora_weights]
        holders = {(each.values[ADAPTER], each.lora_weights.digest) for each in running}
        assert len(holders) == len(dict(holders)) and dict(holders).keys() <= {*range(1, slots + 1)}
        for request in [each for each, since in entered.items() if since + 5 == now]:
            stage.release(request)
    assert 0 < max(entered[each] - since for each, since in arrived.items()) <= 6 * 6
    assert all(entered[each] == since for each, since in arrived.items() if not each.lora_weights)


def test_requests_that_arrive_together_run_adapter_by_adapter():
    entered, requests = [], [request_for(i % 3) for i in range(9)]
    stage = AdapterStage(AdapterSlots(2))
    for request in requests:
        entered += submit(stage, request)
    entered += poll(stage)
    assert entered == [each for i, each in enumerate(requests) if i % 3 < 2]
    for request in requests[::3]:
        stage.release(request)
    assert poll(stage) == requests[2::3]
