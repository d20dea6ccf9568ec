"""No grammar harms the engine or another request, whether it goes wrong while it compiles or at a later mask."""

import json
import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import tritium
from support import Bench, assert_oracle, byte_tokenizer, fixed, prompt_of, save_tiny
from support.memory import growing_by_less_than, peak_mebibytes
from support.ranks import descendants
from tritium.engine.frontend import grammars

NEIGHBOUR = {"regex": "[a-h]{12}", "temperature": 0}


def reference_chain(length):
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def rule_chain(rule, length):
    return "\n".join(rule.format(i, i + 1) for i in range(length))


TOO_COMPLEX = {
    "references": {"json_schema": reference_chain(3000)},
    "references in Lark": {"ebnf": "start: %json " + json.dumps(reference_chain(3000))},
    "Lark rules": {"ebnf": "start: r0\n" + rule_chain('r{}: "a" r{}', 20000) + '\nr20000: "b"'},
    "Lark terminals": {"ebnf": "start: T0\n" + rule_chain('T{}: ("a" T{})?', 9000) + '\nT9000: "b"'},
    "optional letters": {"regex": "a?" * 20000},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOO_COMPLEX)
def test_a_grammar_past_the_limits_is_refused_while_a_neighbour_finishes(engine, name):
    with growing_by_less_than(200), ThreadPoolExecutor(1) as thread:
        refused = thread.submit(engine.generate, "a", TOO_COMPLEX[name])
        assert re.fullmatch(NEIGHBOUR["regex"], engine.generate("a", NEIGHBOUR)["text"])
        while not wait([refused], 0.02).done:
            workers = descendants(engine.input_processor.grammars.fork_server.process.pid)
            assert max(map(peak_mebibytes, workers), default=0) < 600
        with pytest.raises(tritium.InputError, match="too complex"):
            refused.result()


@pytest.mark.slow
def test_a_grammar_that_explodes_at_a_later_mask_fails_alone(tiny):
    bench = Bench(tiny)
    prompts = [prompt_of(5, seed) for seed in range(4)]
    explosive = {"regex": "b[bc]bb" + "a?" * 100000}
    with growing_by_less_than(200):
        *failed, guided, plain = bench.run(prompts, [explosive, explosive, NEIGHBOUR, fixed(12)])
    for result in failed:
        assert "its grammar failed" in result["meta_info"]["finish_reason"]["message"]
    assert re.fullmatch(NEIGHBOUR["regex"], guided["text"])
    assert_oracle(tiny, prompts[3], plain)


def test_a_request_that_breaks_its_matcher_leaves_the_grammar_to_others(tiny):
    bench, tokenizer = Bench(tiny), byte_tokenizer()
    regex = "x{12}|b[bc]bb" + "a?" * 2000
    sound, breaking = ({"regex": regex, "logit_bias": {tokenizer.encode(first)[0]: 99}} for first in "xb")
    beside, broken = bench.run([[1], [2]], [sound, breaking])
    (later,) = bench.run([[1]], sound)
    assert "its grammar failed" in broken["meta_info"]["finish_reason"]["message"]
    assert beside["text"] == later["text"] == "x" * 12


def test_only_a_few_slow_grammars_keep_their_processes_while_they_wait(engine, monkeypatch):
    monkeypatch.setattr(grammars, "_KEPT_GRAMMARS", 1)
    monkeypatch.setattr(grammars, "_QUICK_COMPILE_SECONDS", 0)
    own = engine.input_processor.grammars
    own.latest.clear()
    waiting = [own.compiled("regex", f"waits{number}") for number in range(40)]
    assert 1 < sum(grammar.connection() is not None for grammar in waiting) <= 1 + grammars._PINNED_GRAMMARS


def test_large_grammars_of_real_use_are_followed(engine):
    assert engine.generate("a", {"json_schema": reference_chain(300)})["text"] == "null"
    words = [f"word{i * 7919}" for i in range(20000)]
    for result in engine.generate("a", {"json_schema": {"enum": words}, "n": 4}):
        assert json.loads(result["text"]) in words


def test_waiting_requests_may_have_more_grammars_than_there_are_processes(engine, monkeypatch):
    monkeypatch.setattr(grammars, "_KEPT_GRAMMARS", 1)
    monkeypatch.setattr(grammars, "_QUICK_COMPILE_SECONDS", float("inf"))
    engine.input_processor.grammars.latest.clear()
    numbers = [str(number) for number in range(100, 106)]
    results = engine.generate(["a"] * len(numbers), [{"regex": number} for number in numbers])
    assert [result["text"] for result in results] == numbers


def test_a_tokenizer_may_have_more_tokens_than_the_model_has_rows(tmp_path):
    path = save_tiny(tmp_path, vocab_size=512)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<extra{i}>" for i in range(512 - len(tokenizer))])
    tokenizer.add_tokens(["yes"])  # the grammar allows it, and the model has no row for it
    assert len(tokenizer) == 513
    tokenizer.save_pretrained(path)
    with tritium.Engine(path, device="cpu") as engine:
        results = engine.generate("a", {"regex": "yes|no", "n": 16, "seed": 0, "temperature": 100})
    assert {result["text"] for result in results} == {"yes", "no"}
