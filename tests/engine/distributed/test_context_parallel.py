import os

import pytest

import tritium
from support import fixed, prompt_of
from support.ranks import pids_of, ranked
from support.sparse import assert_selects, save_sparse
from tritium import InputError

# Each rank notes the pairs of a query and a key that its indexers and its attention are given.
COUNTING = """
import os
from dataclasses import replace

import tritium


def count(op, place):
    def counted(*args, **optional):
        queries, lengths = args[place].diff(), args[place + 1]
        with open(f"{os.path.dirname(__file__)}/{op.name}.{os.getpid()}", "a") as file:
            print(int((queries * (2 * lengths - queries + 1) // 2).sum()), file=file)
        return op.reference(*args, **optional)

    op.implementations["torch"] = replace(op.implementations["torch"], function=counted)


if os.getpid() != FRONT:
    count(tritium.ops["select_entries"], 5)
    count(tritium.ops["latent_attention"], 4)
"""


@pytest.mark.slow
def test_ranks_split_a_prompt_and_a_stage_reuses_the_selection_of_the_one_before(tmp_path):
    path, plugin = save_sparse(tmp_path / "model"), tmp_path / "counting.py"
    plugin.write_text(COUNTING.replace("FRONT", str(os.getpid())))
    options = {"tp_size": 2, "pp_size": 2, "enable_prefill_cp": True, "kernel_backend": "torch"}
    with ranked(path, plugins=[str(plugin)], **options) as engine:
        for each in tmp_path.glob("*_*.*"):
            each.unlink()
        engine.generate(None, fixed(1), input_ids=prompt_of(96, 9))
        for name, layers in ("select_entries", 1), ("latent_attention", 2):
            pairs = [sum(map(int, (tmp_path / f"{name}.{pid}").read_text().split())) for pid in pids_of(engine)]
            assert pairs == [layers * (96 * 97 // 2) // 2] * 4
        prompts = [prompt_of(length, length) for length in (53, 2, 19)]
        asked = {"return_logprob": True, "return_indexer_topk": True}
        assert_selects(path, prompts, engine.generate(None, fixed(5), input_ids=prompts, **asked))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "enable_prefill_cp needs tp_size above 1"),
        ({"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, "needs attention groups of several ranks"),
        ({"tp_size": 2}, "enable_prefill_cp needs a model with sparse attention"),
    ],
)
def test_what_it_cannot_serve_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tritium.Engine(tiny, device="cpu", enable_prefill_cp=True, **options)
