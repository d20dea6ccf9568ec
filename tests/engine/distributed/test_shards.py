"""Every family's weights are split rightly. Threads stand in for processes here, since those take seconds to start."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

from support import Bench, assert_oracle, assert_same, fixed, prompt_of, reference, save_tiny
from support.hybrids import save_hybrid
from support.media import assert_matches, network, plain, sound
from support.ranks import MOE, loopback_group
from tritium.engine import replica_workers
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.worker import startup
from tritium.kernels.distributed.collectives import Ranks
from tritium.models.loading.stored import Stored
from tritium.perf.driver import Driver

PROMPTS = [prompt_of(21), prompt_of(3, 1)]
SIZES = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "chunked_prefill_size": 16}


@pytest.fixture
def together(monkeypatch):
    """Each rank has a scheduler of its own, and as all get the same requests, all take the same steps."""

    def run(path, size, submit, blocks=1, **options):
        with ThreadPoolExecutor(size) as threads:
            drivers = []
            for group in list(threads.map(partial(loopback_group, dist.HashStore(), size), range(size))):
                ranks = Ranks(group, group, expert_blocks=blocks)
                monkeypatch.setattr(replica_workers, "start_runner", partial(startup.start_runner, ranks=ranks))
                drivers.append(Driver({"model_path": path, "logprobs_mode": "raw", **SIZES, **options}))
            jobs = [submit(driver) for driver in drivers]
            list(threads.map(Driver.finish, drivers))
        monkeypatch.setattr(replica_workers, "start_runner", startup.start_runner)
        first, *others = ([driver.results[job] for job in own] for driver, own in zip(drivers, jobs, strict=True))
        assert_same(others, [first] * len(others))
        return first

    return run


def scored(driver):
    return [driver.submit(ids, fixed(4), return_logprob=True, logprob_start_len=0) for ids in PROMPTS]


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "changes", "size", "blocks"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "40KB"}, 2, 1),
        ("Llama", {"num_key_value_heads": 1, "intermediate_size": 60, "vocab_size": 259}, 3, 1),
        ("Phi3", {"pad_token_id": 0, "num_attention_heads": 4, "hidden_size": 64}, 4, 1),
        ("Gemma2", {"sliding_window": 7}, 2, 1),
        ("Gemma3", {"sliding_window": 7}, 2, 1),
        ("Mixtral", EXPERTS, 2, 1),
        ("Mixtral", EXPERTS, 2, 2),
        ("GptOss", EXPERTS | {"sliding_window": 7}, 2, 1),
        ("GptOss", EXPERTS | {"sliding_window": 7, "num_attention_heads": 4}, 4, 2),
    ],
)
def test_a_family_matches_transformers(together, tmp_path, family, changes, size, blocks):
    path = save_tiny(tmp_path, family, **changes)
    for prompt, result in zip(PROMPTS, together(path, size, scored, blocks), strict=True):
        assert_oracle(path, prompt, result)


@pytest.mark.parametrize(
    ("family", "changes", "size"),
    [
        ("Qwen3Next", {"num_attention_heads": 4}, 4),  # two ranks have each key head
        ("Qwen3_5", {}, 2),
        ("FalconH1", {"num_attention_heads": 4}, 4),  # and here each group of the norm
    ],
)
def test_a_recurrent_hybrid_matches_transformers(together, tmp_path, family, changes, size):
    path = save_hybrid(tmp_path, family, **changes)
    for prompt, result in zip(PROMPTS, together(path, size, scored), strict=True):
        assert_oracle(path, prompt, result)


@pytest.mark.parametrize("blocks", [1, 2])
def test_stacked_experts(together, moe, tmp_path, blocks):
    reference(moe).save_pretrained(tmp_path)
    save_file({name: w.clone() for name, w in reference(moe).state_dict().items()}, tmp_path / "model.safetensors")
    for prompt, result in zip(PROMPTS, together(str(tmp_path), 2, scored, blocks), strict=True):
        assert_oracle(moe, prompt, result)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForSequenceClassification"])
def test_transposed_weights_and_an_encoder(together, tmp_path, name):
    kind, sizes = getattr(transformers, name), {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = kind(kind.config_class(**sizes, intermediate_size=80, vocab_size=264, max_position_embeddings=64))
    for weight in model.parameters():
        weight.data.normal_(std=0.2)
    model.save_pretrained(tmp_path)

    def submit(driver):
        return scored(driver) if name.startswith("GPT2") else [driver.submit(ids, None) for ids in PROMPTS]

    alone = Driver({"model_path": str(tmp_path), **SIZES})
    jobs = submit(alone)
    alone.finish()
    assert_same(together(str(tmp_path), 2, submit), [alone.results[job] for job in jobs])


def test_encoder_decoders(together, tiny_family):
    path = tiny_family("T5")
    (result,) = together(path, 2, lambda driver: [driver.submit(PROMPTS[0], fixed(20), return_logprob=True)])
    start = torch.tensor([[network(path).generation_config.decoder_start_token_id]])
    assert_matches(path, {"input_ids": torch.tensor(PROMPTS[:1]), "decoder_input_ids": start}, result)

    def transcribe(driver):
        asked = Arguments("", plain(6) | {"language": "en"}, audio_data=sound(0), return_logprob=True)
        return [driver.start(job) for job in driver.input_processor.jobs(asked, stream=False)]

    alone = Bench(path := tiny_family("Whisper"))
    (job,) = transcribe(alone)
    alone.finish()
    assert_same(together(path, 2, transcribe), [alone.results[job]])


def test_a_rank_reads_only_its_slice_of_the_checkpoint(together, tmp_path, monkeypatch):
    path, raw, read = save_tiny(tmp_path, "Qwen3Moe", **MOE), Stored.raw, []
    monkeypatch.setattr(Stored, "raw", lambda *args: read.append((found := raw(*args)).nbytes) or found)
    whole = sum(each.nbytes for each in reference(path).parameters())
    for blocks in 1, 2:
        read.clear()
        together(path, 2, scored, blocks)
        assert whole < sum(read) < 1.02 * whole  # both ranks together, and each has all norms and routers
