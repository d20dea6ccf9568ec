import base64
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import safetensors.torch

import tritium
from support import assert_oracle, fixed, prompt_of, reference, save_tiny
from support.ranks import MOE, PROMPTS, assert_gone, descendants, pids_of, ranked
from support.server import serving, until
from support.updates import save_trained, tensors_of
from tritium.errors import InputError

PROMPT = prompt_of(21)


def assert_serves(engine, path, prompts=(PROMPT,)):
    results = engine.generate(None, fixed(8), input_ids=list(prompts), return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)


def is_from(path, prompt, result):
    try:
        assert_oracle(path, prompt, result)
    except AssertionError:
        return False
    return True


@pytest.mark.slow
def test_ranks_take_their_shares_from_a_trainer_tensors_and_disk(tmp_path, pusher):
    """Two stages with a tied head, whose experts have moved between the two ranks of each."""
    old = save_tiny(tmp_path / "old", "Qwen3Moe", num_hidden_layers=3, tie_word_embeddings=True, **MOE)
    new = save_trained(tmp_path / "new", old)
    layout = {"tp_size": 2, "ep_size": 2, "pp_size": 2, "enable_eplb": True, "eplb_rebalance_num_iterations": 4}
    tiers = {"enable_hierarchical_cache": True, "hicache_storage_url": str(tmp_path), "hicache_prefetch_threshold": 4}
    with ranked(old, **layout, **tiers) as engine:
        assert_serves(engine, old, PROMPTS[2:5])
        assert engine.stats()["experts_moved"]
        with pytest.raises(InputError, match="no room for this engine's 4 ranks"):
            engine.init_weights_update_group("127.0.0.1", 1, 1, 4)
        engine.init_weights_update_group(**pusher.open_group(5))
        engine.update_weights_from_distributed(**pusher.push(new)), pusher.wait()
        assert_serves(engine, new, PROMPTS[2:5])
        # Only one rank of the last stage reads this, and the others must not go on without it.
        tensors, name = tensors_of(old), "model.layers.2.mlp.experts.7.up_proj.weight"
        with pytest.raises(InputError, match=f"{name} is torch.int32"):
            engine.update_weights_from_tensor(tensors | {name: tensors[name].int()})
        engine.release_memory_occupation(), engine.resume_memory_occupation()
        assert_serves(engine, new)
        engine.update_weights_from_tensor(reference(old).state_dict())
        assert_serves(engine, old)
        engine.update_weights_from_disk(new)
        assert_serves(engine, new)
        relays = [each for pid in pids_of(engine) for each in descendants(pid)]
    assert_gone(relays)


@pytest.mark.in_process
def test_the_server_updates_only_when_told_that_it_may(tmp_path, tiny, newer, pusher):
    def assert_answers(path):
        body = {"input_ids": PROMPT, "sampling_params": fixed(4), "return_logprob": True}
        assert_oracle(path, PROMPT, site.ask("/generate", body)[1])

    def serialized(data):
        return {"serialized_named_tensors": [base64.b64encode(data).decode()] * 2}

    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    others = {*descendants(os.getpid())}
    with serving(tiny, enable_weight_updates=True) as site:
        assert site.ask("/update_weights_from_disk", {"model_path": newer})[1]["success"]
        assert_answers(newer)
        assert site.ask("/model_info")[1]["model_path"] == newer
        status, body = site.ask("/update_weights_from_tensor", serialized(pickle.dumps(Marker())))
        assert (status, body["success"]) == (400, False) and "pickle" in body["message"]
        assert not (tmp_path / "ran").exists()
        assert site.ask("/update_weights_from_tensor", serialized(safetensors.torch.save(tensors_of(tiny))))[0] == 200
        assert_answers(tiny)
        assert site.ask("/init_weights_update_group", pusher.open_group())[0] == 200
        assert site.ask("/update_weights_from_distributed", pusher.push(newer) | {"flush_cache": False})[0] == 200
        pusher.wait()
        assert site.ask("/release_memory_occupation", b"")[0] == 200
        assert [site.ask(path)[0] for path in ("/health", "/health_generate")] == [200, 503]
        assert site.ask("/generate", {"input_ids": PROMPT})[0] == 503
        assert site.ask("/resume_memory_occupation", {"tags": ["weights", "kv_cache"]})[0] == 200

        back = "/update_weights_from_disk", {"model_path": tiny}
        assert site.ask(*back, Origin=site.url)[0] == 403
        site.service.may_administer = False
        assert site.ask(*back)[0] == 403
        assert_answers(newer)
        relays = {*descendants(os.getpid())} - others
    assert_gone(relays)
    with serving(tiny, api_key="key") as site:
        status, body = site.ask(*back, Authorization="Bearer key")
        assert status == 403 and "--enable-weight-updates" in body["error"]["message"]


def test_tensors_of_other_sizes_than_were_declared_harm_nothing(tiny, newer, pusher):
    with tritium.Engine(tiny, device="cpu") as engine:
        for dtype, message in ("bfloat16", "larger than its dtype"), ("float64", "smaller than its dtype"):
            engine.init_weights_update_group(**pusher.open_group())
            given = {name: each[:1] for name, each in pusher.push(newer, count=1).items()}
            with pytest.raises(InputError, match=f"{message} .* has left group"):
                engine.update_weights_from_distributed(**given | {"dtypes": [dtype]})
            pusher.wait()
        assert_serves(engine, tiny)


def test_a_second_process_pushes_weights_under_load_and_may_die(tiny, newer, pusher):
    done, seeds, answers = threading.Event(), count(), []
    phase = 0  # odd while an update is under way

    def client():
        while not done.is_set():
            began, prompt = phase, PROMPT + prompt_of(3, next(seeds))
            answers.append(
                (began, prompt, engine.generate(None, fixed(12), input_ids=prompt, return_logprob=True), phase)
            )

    def run_a_while():
        until(lambda: sum(each[0] == phase for each in answers) >= 6)

    with tritium.Engine(tiny, device="cpu", page_size=4) as engine, ThreadPoolExecutor(5) as threads:
        clients = [threads.submit(client) for _ in range(4)]
        try:
            with pytest.raises(InputError, match="no group named"):
                engine.update_weights_from_distributed(["a"], ["float32"], [[1]])
            engine.init_weights_update_group(**pusher.open_group())
            misnamed = pusher.push(newer)
            misnamed["names"][3] = "model.other.weight"
            with pytest.raises(InputError, match=r"unused: model\.other\.weight"):
                engine.update_weights_from_distributed(**misnamed)
            pusher.wait(), run_a_while()
            phase = 1
            engine.update_weights_from_distributed(**pusher.push(newer)), pusher.wait()
            phase = 2
            half = threads.submit(engine.update_weights_from_distributed, **pusher.push(tiny, count=9))
            pusher.wait(), run_a_while()
            pusher.process.kill()
            with pytest.raises(InputError, match=r"the trainer did not send .* has left group"):
                half.result()
            phase = 4
            run_a_while()
        finally:
            done.set()
        assert not any(each.result() for each in clients)
    for began, prompt, result, ended in answers:
        possible = [tiny] * (began <= 1) + [newer] * (ended >= 1)
        assert len(result["output_ids"]) == 12 and any(is_from(path, prompt, result) for path in possible)
    assert any(began <= 1 <= ended for began, _, _, ended in answers)
    assert any(result["meta_info"]["cached_tokens"] for began, _, result, _ in answers if began == 2)
