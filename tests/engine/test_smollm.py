import subprocess
import sys

import pytest

import tritium
from support import SMOLLM, Bench, assert_oracle, fixed

pytestmark = pytest.mark.hub

STORY = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book. "


def test_it_matches_transformers_under_chunking_hits_retraction_and_overlap():
    bench = Bench(SMOLLM, dtype="float32", page_size=16, chunked_prefill_size=24, max_total_tokens=144)
    endings = "One night", "Grüße aus Köln, 東京から", "def fibonacci(n):", "1, 2, 3,"
    prompts = [bench.input_processor.tokenizer.encode(STORY * 2 + ending) for ending in endings]
    jobs = [bench.submit(prompt, fixed(28), logprob_start_len=-(i > 0)) for i, prompt in enumerate(prompts)]
    bench.finish()
    for prompt, job in zip(prompts, jobs, strict=True):
        assert_oracle(SMOLLM, prompt, bench.results[job])
    assert bench.scheduler.retractions
    assert [bench.results[job]["meta_info"]["cached_tokens"] for job in jobs] == [0, 32, 32, 32]


def test_it_chats_and_stops_by_itself():
    with tritium.Engine(model_path=SMOLLM, device="cpu") as engine:
        result = engine.chat([{"role": "user", "content": "What is the capital of France?"}])
        assert engine.stats()["pool_bytes"] <= 2 << 30
    assert "Paris" in result["text"]
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_prompt_logprobs_on_4096_tokens_stay_within_weights_and_pool_and_1_gib():
    code = f"""
import re, tritium
engine = tritium.Engine({SMOLLM!r}, device="cpu", max_total_tokens=4112)
meta = engine.generate(input_ids=list(range(4096)), sampling_params={{"max_new_tokens": 1}}, return_logprob=True,
                       logprob_start_len=0, top_logprobs_num=5)["meta_info"]
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(len(meta["input_top_logprobs"]), peak - engine.stats()["weight_bytes"] - engine.stats()["pool_bytes"])
"""
    scored, extra = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    print(f"{extra >> 20} MiB beyond weights and pool")
    assert scored == 4096 and extra <= 1 << 30
