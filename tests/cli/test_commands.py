import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest

from support import fixed
from tritium.cli.main import run
from tritium.engine.worker.runner import Runner
from tritium.kernels.catalog import ops

PROMPTS = ["first", "Grüße, 東京 🙂", "สวัสดี\u2028नमस्ते", "[not json"]


@pytest.fixture
def tritium(capsys, tiny):
    def command(*arguments, model=True):
        status = run([*map(str, arguments), *(("--model", tiny, "--device", "cpu") if model else ())])
        return status, *capsys.readouterr()

    return command


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_one_prompt_streams_through_the_chat_template_unless_told_not_to(tritium, engine):
    status, out, err = tritium("generate", "hi", "--max-new-tokens", 7)
    assert (status, out) == (0, engine.chat([{"role": "user", "content": "hi"}], fixed(7))["text"] + "\n")
    assert err.splitlines()[-1].startswith("7 tokens in") and err.endswith("tokens/s\n")
    assert (
        tritium("generate", "hi", "--max-new-tokens", 7, "--no-chat")[1]
        == engine.generate("hi", fixed(7))["text"] + "\n"
    )


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(PROMPTS),
        "\ufeff" + "\r\n".join(PROMPTS) + "\r\n",
        "\n \n" + "\r\r".join(PROMPTS) + "\n\n",
        "\ufeff\r\n" + "\r\n\r\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_results(tritium, engine, tmp_path, content):
    (tmp_path / "in.txt").write_bytes(content.encode())
    status, out, err = tritium(
        "generate", "--input", tmp_path / "in.txt", "--output", tmp_path / "out", "--max-new-tokens", 5
    )
    assert (status, out) == (0, "") and "4/4" in err
    assert records((tmp_path / "out").read_text()) == engine.generate(PROMPTS, {"max_new_tokens": 5}, rid=list("0123"))


def test_json_lines_mix_their_kinds_and_come_out_in_input_order(tritium, engine, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {"prompt": "a", "max_new_tokens": 9.0},
        {"input_ids": [1, 2], "max_new_tokens": 0},
        {"messages": messages, "arrival_s": 5},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    results = records(tritium("generate", "--input", tmp_path / "in.jsonl", "--max-new-tokens", 2)[1])
    assert [len(result["output_ids"]) for result in results] == [9, 0, 2]
    assert results[2]["text"] == engine.chat(messages, fixed(2))["text"]


@pytest.mark.parametrize("interrupt", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, None])
def test_an_interrupt_or_a_failure_keeps_every_finished_result(tritium, tmp_path, monkeypatch, request, interrupt):
    counts, launch, steps = [2, 150, 3, 150], Runner.launch, []

    def interrupting(*args):
        steps.append(None)
        if len(steps) == 10:
            os.kill(os.getpid(), interrupt)  # fails for None
        return launch(*args)

    if interrupt:  # the test runner may have been started with it ignored
        request.addfinalizer(partial(signal.signal, interrupt, signal.signal(interrupt, signal.default_int_handler)))

    monkeypatch.setattr(Runner, "launch", interrupting)
    (tmp_path / "in").write_text("\n".join(json.dumps({"prompt": "a", "max_new_tokens": count}) for count in counts))
    status, out, err = tritium("generate", "--input", tmp_path / "in", "--sampling-params", '{"ignore_eos": true}')
    assert status == (130 if interrupt else 1)
    assert ("2 of 4 results were written" if interrupt else "the engine failed") in err
    assert [(result["index"], len(result["output_ids"])) for result in records(out)] == [(0, 2), (2, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not JSON"),
        (b'{"prompt": "a"}\r\n{"promt": "b"}', "line 2: unknown field 'promt'; did you mean 'prompt'?"),
        (b'{"prompt": "a"}\n[1]', "line 2: each line must hold one JSON object"),
        (b'{"prompt": "a"}\n' + b"[" * 10**5, "line 2: not JSON"),
        (b'{"prompt": "a"}\n{"prompt": ["b"]}', "line 2: prompt must be a string"),
        (b'{"prompt": "a"}\n{"input_ids": [999]}', "line 2: input_ids[0]"),
        (b'{"prompt": ""}', "line 1: the prompt is empty"),
        (b"a\n" + b"b" * 200, "line 2: the prompt has 200 tokens"),
        ("a\ncafé".encode("cp1252"), "line 2: byte 4 is not UTF-8"),
        ("a\nb".encode("utf-16-le"), "line 1: it has a NUL byte"),
        (b"\n\n", "has no prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_earlier_results_stay(tritium, tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    (tmp_path / "out").write_text("earlier")
    status, _, err = tritium("generate", "--input", tmp_path / "in", "--output", tmp_path / "out", "--overwrite")
    assert status == 2 and message in err and err.count("\n") == 1
    assert (tmp_path / "out").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "either a prompt or --input"),
        (["generate", ""], "the prompt is empty"),
        (["generate", "a", "--page-sise", 1], "--page-size"),
        (["generate", "a", "--page-size", "x"], "--page-size"),
        (["generate", "a", "--top-p", 7], "top_p must be"),
        (["generate", "a", "--sampling-params", "{"], "not JSON"),
        (["generate", "--input", "absent"], "cannot read absent"),
        (["generate", "--input", __file__, "--output", __file__], "would overwrite"),
        (["generate", "a", "--output", "absent/out"], "no folder absent"),
        (["generate", "a", "--config", "absent"], "absent"),
        (["bench", "engin"], "did you mean 'engine'"),
        (["bench", "engine", "--workload", "singel"], "did you mean 'single'"),
        (["bench", "engine", "--workload", "single"], "fit in 160 tokens"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(tritium, arguments, message):
    status, out, err = tritium(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_config_file_sets_options_and_flags_win(tritium, tiny, tmp_path):
    (config := tmp_path / "c.yaml").write_bytes(f"\ufeffmodel: {tiny}\r\ncontext-length: 8\r\ndevice: cpu\r\n".encode())
    assert "context holds 8" in tritium("generate", "a" * 9, "--no-chat", "--config", config, model=False)[2]
    assert tritium("generate", "a" * 9, "--no-chat", "--config", config, "--context-length", 12, model=False)[0] == 0


def test_check_exits_by_its_findings(tritium, monkeypatch):
    assert tritium("check", "--op", "silu*", "--device", "cpu", model=False)[:2][0] == 0
    assert "ok   silu_gate triton sm_90" in tritium("check", "--op", "silu*", "--target", "sm_90", model=False)[1]
    assert (
        tritium("check", "--op", "nothing", model=False)[0] == tritium("check", "--target", "sm_1", model=False)[0] == 2
    )
    implementations = ops["silu_gate"].implementations
    monkeypatch.setitem(
        implementations, "wrong", replace(implementations["torch"], name="wrong", function=lambda x: x.chunk(2, 1)[0])
    )
    status, out, _ = tritium("check", "--op", "silu*", "--device", "cpu", model=False)
    assert status == 1 and "FAIL silu_gate wrong float32" in out


def test_models_tells_whether_a_folders_weight_files_can_be_loaded(tritium, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = folder / "model.safetensors"
    status, out, _ = tritium("models", folder, model=False)
    assert status == 0 and "runs natively" in out and "no weights" not in out

    weights.write_bytes(weights.read_bytes()[:-100])
    status, out, err = tritium("models", folder, model=False)
    assert (status, out) == (2, "") and "may be cut short" in err
    assert tritium("models", folder, "--load-format", "dummy", model=False)[0] == 0

    pickle = weights.rename(folder / "pytorch_model.bin")
    status, out, _ = tritium("models", folder, model=False)
    assert status == 1 and out.startswith("refused") and "safetensors only" in out

    pickle.unlink()
    status, out, _ = tritium("models", folder, model=False)
    assert status == 0 and "The folder has no weights" in out
