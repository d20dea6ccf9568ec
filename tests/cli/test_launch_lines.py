"""Launch lines, keywords and config files that were written for SGLang."""

import logging
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tritium
from support import fixed
from tritium.cli.main import run
from tritium.engine.config import sglang_flags
from tritium.engine.config.option_fields import options_by_spelling
from tritium.engine.config.options import Options
from tritium.engine.config.translation import Translation
from tritium.engine.config.validation import parse_options
from tritium.server.options import ServerOptions


@pytest.fixture
def launch(monkeypatch, capsys):
    """Return a function that gives the options with which a line would start the server, or else its error."""
    started = []

    def record(engine_options, server_options):
        started.append(vars(parse_options(engine_options)) | vars(server_options))

    def launch_line(line):
        status = run(["serve", "--model-path", "m", *shlex.split(line)])
        return started.pop() if status == 0 else capsys.readouterr().err

    monkeypatch.setattr("tritium.server.run.serve", record)
    return launch_line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--tp 2 --mem-frac=0.5 --trust-rem --served-model x", {"tp_size": 2, "mem_fraction_static": 0.5}),
        ("--tensor-par 2 --chunked-prefill -1 --api-key=--k", {"chunked_prefill_size": -1, "api_key": "--k"}),
        ("--context-len 32k --max-total-tokens 1.5Ki", {"context_length": 32000, "max_total_tokens": 1536}),
        ("--attention-backend fa3 --quantization awq_marlin", {"attention_backend": "auto", "quantization": "awq"}),
        ("--attention-backend torch_native --kv-cache-dtype bf16", {"attention_backend": "torch"}),
        ("--speculative-algo eagle", {"speculative_algorithm": "NEXTN"}),
        ("--speculative-algo EAGLE --speculative-draft-model m", {"speculative_algorithm": "NEXTN"}),
        ("--speculative-algo EAGLE --speculative-draft-model head", {"speculative_algorithm": "EAGLE"}),
        (
            "--speculative-algo NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft 8",
            {"speculative_num_draft_tokens": 3},
        ),
        (
            """--lora-paths a=x '{"lora_name": "b", "lora_path": "y", "pinned": true}' --lora-paths c=z""",
            {"lora_paths": ("a=x", "b=y", "c=z")},
        ),
        ("--lora-paths a=x --lora-target-modules q_proj v_proj", {"lora_target_modules": ("q_proj", "v_proj")}),
        ("--cuda-graph-bs 1 8 4 --base-gpu-id 2", {"cuda_graph_max_bs": 8, "device": "cuda:2"}),
        ("--moe-a2a-backend deepep --deepep-mode auto --tp 4", {"ep_size": 4}),
        ("--moe-a2a-backend none --tp 4 --watchdog-timeout 900", {"ep_size": 1, "watchdog_timeout": 900}),
        ("--watchdog-timeout 900 --nccl-init-addr node:1", {"watchdog_timeout": None, "dist_init_addr": None}),
        ("--skip-server-warmup --gc-threshold 1 2 --cpu-offload-gb 0 --port 1", {"port": 1}),
        ("--log-level WARNING --no-enable-torch-compile", {"log_level": "warning", "enable_torch_compile": False}),
    ],
)
def test_a_launch_line_gives_the_options_that_it_means(launch, line, expected):
    options = launch(line)
    assert isinstance(options, dict), options
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "messages"),
    [
        (
            "--page-sise 4 --colour --sampling-defaults openai --kv-cache-dtype fp8_e5m2",
            ["'page_sise'; did you mean 'page_size'", "'colour'", "generation_config.json", "fp8_e4m3"],
        ),
        ("--enable-dp", ["--enable-dp is ambiguous", "--enable-dp-attention", "--enable-dp-lm-head"]),
        ("--cpu-offload-gb 8", ["weights are not offloaded"]),
        ("--chat-template chatml", ["named templates"]),
        ("--base-gpu-id 1 --device cuda:2", ["give one of them"]),
        ("--port", ["--port takes one value, got 0"]),
        ("--tp 2 4", ["--tp-size takes one value, got 2"]),
        ("--trust-remote-code false", ["takes no value"]),
        ("--cuda-graph-bs many", ["cuda_graph_bs must be an integer"]),
    ],
)
def test_one_error_names_every_fault(launch, line, messages):
    error = launch(line)
    assert error.count("\n") == 1
    for message in messages:
        assert message in error


def test_each_change_is_logged_once_without_values_and_the_log_level_applies(launch, caplog):
    line = "--attention-backend fa3 --sampling-backend pytorch --lora-backend csgmv --model-loader-extra-config hush"
    launch(line)
    assert caplog.messages == [
        "ignoring sampling_backend, lora_backend: tritium chooses its own kernels",
        "ignoring model_loader_extra_config: it tunes how SGLang loads weights",
        "taking attention_backend=fa3 as auto: tritium chooses its own kernels",
    ]
    caplog.clear()
    launch(f"{line} --log-level error")
    assert not caplog.messages


def test_a_config_file_and_the_flags_are_translated_together(launch, tmp_path):
    config = tmp_path / "launch.yaml"
    config.write_text("tensor-parallel-size: 2\nmoe-a2a-backend: deepep\nenable-p2p-check: true\ncontext-length: 8k\n")
    options = launch(f"--config {config} --tp 8")
    assert (options["tp_size"], options["ep_size"], options["context_length"]) == (8, 8, 8000)

    config.write_text("colour: 1\nflavour: 2\n")
    error = launch(f"--config {config}")
    assert all(word in error for word in ("launch.yaml", "'colour'", "'flavour'"))


def test_an_engine_takes_sglangs_keywords_and_answers_as_without_them(tiny, engine, caplog):
    keywords = {"port": 1, "attention_backend": "fa3", "enable_memory_saver": True, "disaggregation_mode": "null"}
    neutral = {"grpc_mode": False, "cpu_offload_gb": 0, "torchao_config": "", "base_gpu_id": 0, "hicache_size": 0}
    with tritium.Engine(model_path=tiny, device="cpu", max_total_tokens=256, **keywords, **neutral) as other:
        assert other.generate("hi", fixed(4))["output_ids"] == engine.generate("hi", fixed(4))["output_ids"]
    assert "ignoring port: only the server" in caplog.text
    with pytest.raises(tritium.InputError, match=r"incremental_streaming_output is not supported.*'colour'"):
        tritium.Engine(tiny, incremental_streaming_output=True, colour=1)


def test_the_tokenizer_and_its_template_come_from_tokenizer_path(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    weights = shutil.copytree(tiny, tmp_path / "weights", ignore=shutil.ignore_patterns("*token*", "*.jinja"))

    with tritium.Engine(weights, tokenizer_path=tmp_path / "tokenizer", device="cpu", max_total_tokens=256) as engine:
        answer = engine.chat([{"role": "user", "content": "hi"}], fixed(4))
        prompt_ids = tokenizer.encode("Q: hi A:", add_special_tokens=False)
        assert answer["meta_info"]["prompt_tokens"] == len(prompt_ids)
        assert answer["output_ids"] == engine.generate(None, fixed(4), input_ids=prompt_ids)["output_ids"]
    with pytest.raises(tritium.InputError, match=r"tokenizer_path: .* has no tokenizer"):
        tritium.Engine(tiny, tokenizer_path=weights)


def test_log_level_applies_to_the_logger_and_its_absence_changes_nothing(tiny):
    logger = logging.getLogger("tritium")
    for level in "debug", None:
        tritium.Engine(tiny, device="cpu", max_total_tokens=256, log_level=level).shutdown()
        assert logger.level == logging.DEBUG


def test_no_flag_is_both_ours_and_in_the_table_nor_twice_in_it():
    rows = sglang_flags.IGNORED + sglang_flags.REFUSED
    names = Counter([*sglang_flags.FOLLOWED, *(name for row in rows for name in row.neutral_values())])
    assert not names.keys() & options_by_spelling(Options, ServerOptions).keys()
    assert max(names.values()) == 1
    assert sglang_flags.SERVER_ONLY.neutral_values().keys() <= options_by_spelling(ServerOptions).keys()


def test_no_value_is_both_ours_and_in_the_table_and_each_maps_to_one_of_ours():
    for row in sglang_flags.MAPPED_VALUES + sglang_flags.REFUSED_VALUES:
        choices = options_by_spelling(Options, ServerOptions)[row.option].metadata.get("choices")
        if choices:
            assert not {choice.lower() for choice in choices} & set(row.theirs.split())
            assert row.ours in (*choices, None)


@pytest.mark.parametrize("name", sglang_flags.FOLLOWED)
def test_a_followed_flag_sets_the_option_that_the_table_names(name):
    value = {"cuda_graph_backend_decode": "disabled"}.get(name, 2)
    (option,) = Translation({"tp_size": 2, name: value}, Options).options.keys() - {"tp_size"}
    assert sglang_flags.FOLLOWED[name].startswith(f"`{option}")


def test_the_docs_have_the_tables():
    page = (Path(__file__).parents[2] / "docs" / "from-sglang.md").read_text()
    for table in sglang_flags.as_markdown():
        assert table in page, f"docs/from-sglang.md should have:\n{table}"
