import json
import linecache
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from tritium.kernels.catalog import ops
from tritium.kernels.native import library
from tritium.kernels.runtime import source, tuning
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Implementation, Key, Space
from tritium.kernels.runtime.source import read_source
from tritium.kernels.runtime.target import INTERPRETER
from tritium.kernels.runtime.tuning import Entry, device_name, predicted_table_path, read_table, table_path, write_table
from tritium.perf.check.configurations import check_configurations

HERE = device_name(torch.device("cpu"))


def entry(op, name, default="torch", **config):
    return Entry(name, config, ops[op].implementations[name].source.digest, 1.0, default, 2.0)


def test_a_key_takes_the_users_entry_then_the_shipped_one_then_its_nearest_then_the_default(monkeypatch):
    op = ops["silu_gate"]
    implementation = replace(op.implementations["triton"], space=Space(BLOCK=range(1024, 8192, 1024), num_warps=(4,)))
    monkeypatch.setitem(op.implementations, "triton", implementation)

    def table(**blocks):
        return {
            Key("f", int(n[1:])): entry("silu_gate", "triton", "triton", BLOCK=1024 * b, num_warps=4)
            for n, b in blocks.items()
        }

    user = table(n4=1, n64=2, n512=3, n2048=4)
    user[Key("f", 512)] = user[Key("f", 512)]._replace(source="edited")
    user[Key("f", 2048)] = user[Key("f", 2048)]._replace(implementation="removed")
    binding = Binding(op, implementation, INTERPRETER, (), {"user": user, "shipped": table(n1=5, n4=6, n2048=7)})
    chosen = {n: binding.choose(Key("f", n)) for n in (1, 4, 8, 32, 512, 2048)}
    assert {n: (each.origin, each.config and each.config["BLOCK"] // 1024) for n, each in chosen.items()} == {
        1: ("shipped", 5), 4: ("user", 1), 8: ("user", 1), 32: ("user", 2), 512: ("stale", None), 2048: ("shipped", 7),
    }  # fmt: skip
    assert binding.choose(Key("another family", 4)).origin == "default"

    binding = Binding(op, implementation, INTERPRETER, (), {"user": table(n256=1, n1=9)})
    origins = {n: binding.choose(Key("f", n)).origin for n in (1, 32, 64, 1 << 20)}
    assert origins == {1: "stale", 32: "default", 64: "user", 1 << 20: "user"}


def test_a_prediction_serves_its_own_key_loses_to_any_measured_entry_and_goes_stale():
    op = ops["linear"]
    cublas, tiled = op.implementations["torch"], op.implementations["tiled"]
    config = next(iter(tiled.space))
    winner = entry("linear", "tiled", **config)
    kept = entry("linear", "torch")._replace(default_time_us=1.0)
    predicted = {
        "alone": winner, "exact": winner, "borrowed": winner, "measured stale": winner, "kept": kept,
        "edited": winner._replace(source="edited"), "left the space": winner._replace(config=config | {"BLOCK_M": 1}),
        "another default": winner._replace(default="onednn"),
    }  # fmt: skip
    tables = {
        "user": {Key("exact", 8): kept, Key("measured stale", 8): kept._replace(source="edited")},
        "shipped": {Key("borrowed", 32): kept},
        "predicted": {Key(family, 8): prediction for family, prediction in predicted.items()},
    }
    binding = Binding(op, cublas, INTERPRETER, [tiled], tables)
    chosen = {family: binding.choose(Key(family, 8)) for family in predicted}
    assert {family: (choice.origin, choice.implementation.name) for family, choice in chosen.items()} == {
        "alone": ("predicted", "tiled"), "exact": ("user", "torch"), "borrowed": ("shipped", "torch"),
        "measured stale": ("predicted", "tiled"), "kept": ("predicted", "torch"), "edited": ("stale", "torch"),
        "left the space": ("stale", "torch"), "another default": ("default", "torch"),
    }  # fmt: skip
    assert chosen["alone"].config == config and "tiled" in binding.functions
    assert binding.choose(Key("alone", 16)).origin == "default"
    assert Binding(op, cublas, INTERPRETER, (), tables).choose(Key("alone", 8)).origin == "default"


def test_a_space_leaves_out_what_breaks_its_constraints():
    whole = Space(M=(64, 16), N=(64, 16, 32))
    space = whole.where(lambda config: config["M"] * config["N"] <= 1024).where(lambda config: config["N"] != 32)
    assert list(space) == [{"M": 64, "N": 16}, {"M": 16, "N": 64}, {"M": 16, "N": 16}]
    assert {"M": 64, "N": 64} in whole and {"M": 64, "N": 64} not in space and {"M": 16} not in space
    with pytest.raises(tritium.InputError, match="no combination of M, N"):
        space.where(lambda config: config["M"] > 64)
    with pytest.raises(tritium.InputError, match="reads 'K'"):
        space.where(lambda config: config["K"] > 1)


def test_check_tries_every_value_of_a_constrained_space_and_nothing_outside_it():
    op = ops["silu_gate"]
    space = Space(a=range(4), b=range(4), c=range(3)).where(lambda config: config["a"] + config["b"] == 3)
    tried = []

    def launch(gate_up, config):
        tried.append(config)
        return op(gate_up)

    check_configurations(op, Implementation("mine", launch, space), torch.float32)
    assert all(config in space for config in tried)
    assert len({pair for config in tried for pair in config.items()}) == 4 + 4 + 3

    outside = Implementation("mine", launch, space, default=lambda *_: {"a": 0, "b": 0, "c": 0})
    with pytest.raises(AssertionError, match="the default, a=0 b=0 c=0, breaks a constraint"):
        check_configurations(op, outside, torch.float32)
    with pytest.raises(AssertionError, match="allow c=2 in no configuration"):
        narrowed = space.where(lambda config: config["c"] < 2)
        check_configurations(op, Implementation("mine", launch, narrowed), torch.float32)


def test_no_key_borrows_a_winner_that_is_not_on_offer_or_would_cost_it_its_graph():
    op = ops["attention"]
    triton, eager = op.implementations["triton"], op.implementations["torch"]
    table = {
        Key("f", 4096): entry("attention", "torch", "triton", batch_kib=256),
        Key("f", 1): entry("attention", "flashinfer", "triton"),
    }
    table[Key("f", 2)] = entry("attention", "triton", "triton", **next(iter(triton.space)))
    binding = Binding(op, triton, INTERPRETER, [eager], {"user": table})
    assert [binding.choose(Key("f", n)).origin for n in (4096, 2048, 2, 1)] == ["user", "default", "user", "default"]


def test_a_step_with_a_native_graph_borrows_no_torch_kernel():
    native, eager = (ops["silu_gate"].implementations[name] for name in ("native", "torch"))
    table = {Key("f", 128): entry("silu_gate", "torch", "native")}
    binding = Binding(ops["silu_gate"], native, INTERPRETER, [eager], {"user": table})
    assert [binding.choose(Key("f", n)).implementation.name for n in (64, 128, 256)] == ["native", "torch", "torch"]


@pytest.mark.parametrize("path_of", [table_path, predicted_table_path])
def test_tables_for_other_devices_only_get_a_warning(tiny, tmp_path, caplog, path_of):
    write_table(path_of(tmp_path, "Another GPU", "linear"), {}, {})
    tritium.Engine(tiny, device="cpu", tuning_dir=tmp_path).shutdown()
    assert "tables for another-gpu, but none for this device" in caplog.text


SOURCE = """
import functools, torch, triton, triton.language as tl
SCALE = tl.constexpr(2)
@triton.jit
def helper(x): return x * SCALE
@triton.heuristics({})
@triton.jit
def kernel(x): tl.store(x, helper(tl.load(x)))
def unrelated(): return 1
def tag(*values): return lambda function: function
@torch.no_grad()
@tag(16, 32)
def launch(x): kernel[(1,)](x)
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("x * SCALE", "x + SCALE", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("(1,)", "(2,)", True),
        ("return 1", "return 2", False),
        ("16, 32", "16, 32, 64", False),
        ("def launch(x): ", "def launch(x):\n    # why\n    ", False),
    ],
)
def test_a_digest_follows_what_runs_and_nothing_else(tmp_path, old, new, changes):
    def digest(name, text):
        (path := tmp_path / name).write_text(text)
        linecache.checkcache()
        exec(compile(text, path, "exec"), scope := {"__name__": name})
        source = read_source(scope["functools"].partial(scope["launch"]))
        assert len(source.kernels) == 2
        return source.digest

    assert (digest("a.py", SOURCE) != digest("b.py", SOURCE.replace(old, new))) == changes


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_engine_follows_its_tables_shape_by_shape_and_stays_right(tmp_path, compiled, monkeypatch):
    monkeypatch.setattr(library, "library", lambda dtype: "there is no compiler")
    path = save_tiny(tmp_path / "model", attention_bias=True)
    linear = {
        Key("float32 48->160 bias", 1): entry("linear", "torch", "onednn"),
        Key("float32 48->160 bias", 32): entry("linear", "onednn"),
        Key("float32 80->48", 4): entry("linear", "onednn"),
        Key("float32 48->160", 1): entry("linear", "fbgemm", "fbgemm"),  # these weights need all 32 bits
        Key("float32 48->264", 1): entry("linear", "onednn")._replace(source="edited"),
    }
    write_table(table_path(tmp_path, HERE, "linear"), linear, {})
    options = {"device": "cpu", "tuning_dir": tmp_path, "max_running_requests": 2, "chunked_prefill_size": 32}
    with tritium.Engine(path, enable_torch_compile=compiled, **options) as engine:
        assert_oracle(
            path, prompt_of(30), engine.generate(None, fixed(4), input_ids=prompt_of(30), return_logprob=True)
        )
        stats = engine.stats()
    origins = [
        stats["tuning"][f"linear float32 {family} tokens=1"]
        for family in ("48->160 bias", "80->48", "48->160", "48->264")
    ]
    assert origins == ["user", "user", "default", "stale"]
    assert (stats["kernels"]["linear"], stats["compiles_after_start"]) == ("onednn+torch", 0)
    with tritium.Engine(path, kernel_backend="torch", **options) as engine:
        engine.generate("a" * 30, fixed(2))
        assert engine.stats()["kernels"]["linear"] == "torch"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "entries": {', "is corrupt"),
        ("", "is corrupt"),
        ("[]", "is corrupt"),
        ('{"format": 1, "entries": {"f tokens=1": {"implementation": "torch"}}}', "is corrupt"),
        (
            json.dumps({"format": 1, "entries": {"f tokens=1": Entry("a", {"B": "x"}, "", 1, "a", 1)._asdict()}}),
            "is corrupt",
        ),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_a_corrupt_or_newer_table_is_refused_by_name(tiny, tmp_path, content, message):
    (path := table_path(tmp_path, HERE, "attention")).parent.mkdir()
    path.write_text(content)
    with pytest.raises(tritium.InputError, match=f"attention.json {message}"):
        tritium.Engine(tiny, device="cpu", tuning_dir=tmp_path)


def test_a_table_of_format_1_opens_whole_and_is_written_back_the_same(tmp_path):
    stored = Path(__file__).with_name("table_format_1.json")
    table = read_table(stored)
    assert table == {
        Key("bfloat16 32/8x128 page=16 decode", 8): Entry(
            "triton", {"programs": 264}, "0123456789abcdef", 20.5, "triton", 25.0
        ),
        Key("bfloat16 32/8x128 page=16 decode", 64): Entry("flashinfer", {}, "fedcba9876543210", 90.0, "triton", None),
    }
    write_table(
        tmp_path / "t.json", table, {"device": "an example", "op": "attention", "versions": {"torch": "2.11.0"}}
    )
    assert (tmp_path / "t.json").read_text() == stored.read_text()
    (tmp_path / "t.json").write_bytes(b"\xef\xbb\xbf" + stored.read_bytes().replace(b"\n", b"\r\n"))
    assert read_table(tmp_path / "t.json") == table


def test_shipped_tables_are_not_stale():
    paths = list(tuning.shipped_folder().rglob("*.json"))
    assert paths
    for path in paths:
        for key, each in read_table(path).items():
            assert each.source == ops[path.stem].implementations[each.implementation].source.digest, f"{path}: {key}"


def test_a_changed_helper_in_another_folder_changes_a_kernels_digest(monkeypatch):
    implementation = ops["attention"].implementations["triton"]
    before = read_source(implementation.function).digest
    helpers = {kernel.fn for kernel in implementation.source.kernels if ".layers." in kernel.fn.__module__}
    assert helpers

    parse = source._parse

    def parse_edited(definition):
        text, names = parse(definition)
        return text + " edited" * (definition in helpers), names

    monkeypatch.setattr(source, "_parse", parse_edited)
    assert read_source(implementation.function).digest != before
