"""The compatibility table is true: each pair in it is refused, and the other pairs equal transformers."""

import re
from contextlib import ExitStack
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tritium
from support import TOLERANCE, fixed, prompt_of, save_tiny
from support.covering import covering_array, pairs_in
from support.drafts import draft_at_random, save_head, save_twin
from support.fp8 import assert_rounded
from support.handover import Pair
from support.hybrids import save_hybrid
from support.lora import adapted, save_adapter
from support.media import save_family
from support.ranks import MOE
from support.sparse import save_sparse
from tritium.compatibility import REFUSED_PAIRS, Feature, refused_pair

F = Feature
DOCS_PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
MAX_RANKS = 4

# How each feature is switched on. `options_for` adds the folders of drafters and adapters.
OPTIONS = {
    F.TENSOR_PARALLEL: {"tp_size": 2},
    F.PIPELINE_PARALLEL: {"pp_size": 2},
    F.DATA_PARALLEL: {"dp_size": 2},
    F.EXPERT_PARALLEL: {"ep_size": 2},
    F.EXPERT_BALANCING: {"enable_eplb": True, "eplb_rebalance_num_iterations": 3},
    F.DP_ATTENTION: {"enable_dp_attention": True},
    F.TWO_BATCH_OVERLAP: {"enable_two_batch_overlap": True},
    F.PREFILL_CONTEXT_PARALLEL: {"enable_prefill_cp": True},
    F.PD_MULTIPLEXING: {"enable_pdmux": True},
    F.DISAGGREGATION: {"disaggregation_mode": "decode"},
    F.HIERARCHICAL_CACHE: {"enable_hierarchical_cache": True},
    F.NO_RADIX_CACHE: {"disable_radix_cache": True},
    F.KV_CANARY: {"enable_kv_canary": True},
    F.FP8_CACHE: {"kv_cache_dtype": "fp8"},
    F.QUANTISATION: {"quantization": "int8"},
    F.LORA: {"enable_lora": True, "max_lora_rank": 4},
    F.TORCH_COMPILE: {"enable_torch_compile": True},
    F.DETERMINISTIC: {"enable_deterministic_inference": True},
    F.FLASHINFER: {"attention_backend": "flashinfer"},
    F.TORCH_BACKEND: {"kernel_backend": "torch"},
    F.SPECULATION: {"speculative_algorithm": "NGRAM", "speculative_num_steps": 2},
    F.DRAFT_MODEL: {"speculative_algorithm": "STANDALONE"},
    F.DRAFT_HEAD: {"speculative_algorithm": "EAGLE"},
    F.DRAFT_TREES: {"speculative_eagle_topk": 2},
    F.RELAXED_ACCEPTANCE: {"speculative_accept_threshold_single": 0.5},
}
NEEDS = {
    F.EXPERT_PARALLEL: {F.TENSOR_PARALLEL},
    F.EXPERT_BALANCING: {F.EXPERT_PARALLEL, F.TENSOR_PARALLEL},
    F.DP_ATTENTION: {F.TENSOR_PARALLEL, F.DATA_PARALLEL},
    F.TWO_BATCH_OVERLAP: {F.TENSOR_PARALLEL},
    F.PREFILL_CONTEXT_PARALLEL: {F.TENSOR_PARALLEL},
    F.DRAFT_MODEL: {F.SPECULATION},
    F.DRAFT_HEAD: {F.SPECULATION},
    F.DRAFT_TREES: {F.SPECULATION},
    F.RELAXED_ACCEPTANCE: {F.SPECULATION},
}
# FlashInfer needs CUDA, and tests/kernels/test_flashinfer.py runs it. Relaxed acceptance has no oracle.
RUNNABLE = [feature for feature in OPTIONS if feature not in (F.FLASHINFER, F.RELAXED_ACCEPTANCE)]

# The tiny models, with their traits. The first that suits a set of features runs it.
MODELS = {
    "dense": set(),
    "experts": set(),
    "sparse": {F.SPARSE_ATTENTION},
    "hybrid": {F.RECURRENT},
    "fallback": {F.FALLBACK},
    "t5": {F.ENCODER_DECODER},
}
# The models that have what a feature acts on.
SUITED_MODELS = {
    F.EXPERT_PARALLEL: {"experts", "sparse", "hybrid"},
    F.PREFILL_CONTEXT_PARALLEL: {"sparse"},
    F.DRAFT_HEAD: {"dense", "experts", "fallback"},
}

PROMPTS = [prompt_of(length, length) for length in (45, 3, 21, 9)]
PATTERN = "(ab|ac){5}"


def tp_size_of(features):
    """Context parallelism needs two ranks in each attention group."""
    if {F.PREFILL_CONTEXT_PARALLEL, F.DP_ATTENTION} <= features:
        return 4
    return 2 if F.TENSOR_PARALLEL in features else 1


def num_ranks_of(features):
    num_stages = 2 if F.PIPELINE_PARALLEL in features else 1
    num_replicas = 2 if F.DATA_PARALLEL in features and F.DP_ATTENTION not in features else 1
    return tp_size_of(features) * num_stages * num_replicas


def with_needs(features):
    return frozenset(features).union(*(NEEDS.get(feature, ()) for feature in features))


def model_for(features):
    """Return the first model that these features can run on. A model's name among them leaves no choice."""
    named = [name for name in MODELS if name in features]
    if len(named) > 1:
        return None
    for name in named or MODELS:
        is_suited = all(name in SUITED_MODELS.get(feature, MODELS) for feature in features)
        if is_suited and not refused_pair(features | MODELS[name]):
            return name
    return None


@cache
def complete(features):
    """Return the features with all that they need, or None if no engine can have them all."""
    features = with_needs(features)
    if F.DRAFT_TREES in features and F.DRAFT_HEAD not in features:
        features |= {F.DRAFT_MODEL}
    if {F.DRAFT_MODEL, F.DRAFT_HEAD} <= features or num_ranks_of(features) > MAX_RANKS:
        return None
    return features if model_for(features) else None


def cover(pairs):
    runnable = [pair for pair in pairs if complete(pair)]
    return [case | {model_for(case)} for case in covering_array(runnable, complete, costly=F.TORCH_COMPILE)]


def name_of(case):
    return " ".join([model_for(case), *(feature.name.lower() for feature in OPTIONS if feature in case)])


OPTION_CASES = cover(pairs_in(RUNNABLE))
_COVERED = set().union(*map(pairs_in, OPTION_CASES))
MODEL_CASES = cover({frozenset(pair) for pair in product(MODELS, RUNNABLE)} - _COVERED)


def round_to_int8_grid(path):
    """Make quantising at load lossless, so that one oracle serves with and without it."""
    file = Path(path, "model.safetensors")
    tensors = load_file(file)
    for name, weight in tensors.items():
        if weight.ndim == 2:
            scales = weight.abs().amax(1, keepdim=True) / 127
            tensors[name] = (weight / scales).round() * scales
    save_file(tensors, file, {"format": "pt"})
    return path


def auto_class_of(model):
    return "AutoModelForSeq2SeqLM" if model == "t5" else "AutoModelForCausalLM"


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A function from a model's name, and optionally "adapter", "drafter" or "head", to a folder that has it."""
    savers = {
        "dense": save_tiny,
        "experts": lambda folder: save_tiny(folder, "Qwen3Moe", **MOE),
        "sparse": save_sparse,
        "hybrid": lambda folder: save_hybrid(folder, "Qwen3Next"),
        "fallback": lambda folder: save_tiny(folder, "Olmo2"),
        "t5": lambda folder: save_family(folder, "T5"),
    }

    @cache
    def folder_of(model, companion=None):
        folder = tmp_path_factory.mktemp(companion or model)
        if companion == "adapter":
            return save_adapter(folder, folder_of(model), kind=auto_class_of(model), target_modules=LORA_TARGETS)
        if companion == "drafter":
            return save_twin(folder, folder_of("dense"))
        if companion == "head":
            return save_head(folder, folder_of("dense"), 1)
        return round_to_int8_grid(savers[model](folder))

    return folder_of


# Attention's output and the dense MLPs, which attention groups share, by their names in each tiny model.
LORA_TARGETS = r".*\.(o_proj|mlp\.down_proj|SelfAttention\.o|wo)"


def options_for(features):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "max_running_requests": 4}
    options |= {"chunked_prefill_size": 32, "logprobs_mode": "raw"}
    for feature in OPTIONS:
        if feature in features:
            options |= OPTIONS[feature]
    return options | {"tp_size": tp_size_of(features)}


def start_engines(stack, case, folder_of):
    """Return the engines of a case, and a function that generates with them."""
    model = model_for(case)
    options = options_for(case)
    if F.LORA in case:
        options["lora_paths"] = {"tuned": folder_of(model, "adapter")}
    if F.DRAFT_MODEL in case or F.DRAFT_HEAD in case:
        options["speculative_draft_model_path"] = folder_of(model, "drafter" if F.DRAFT_MODEL in case else "head")

    engine = stack.enter_context(tritium.Engine(folder_of(model), **options))
    if F.SPECULATION in case:
        for replica in engine._loop.call(lambda core: core.replicas).result():
            draft_at_random(replica)
    if F.DISAGGREGATION not in case:
        return engine, engine.generate
    options |= {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    pair = Pair(stack.enter_context(tritium.Engine(folder_of(model), **options)), engine)
    return engine, lambda *args, **arguments: pair.generate(*args, **arguments)[0]


@cache
def oracle_model(path, auto_class, adapter):
    if adapter:
        return adapted(path, adapter, auto_class)
    model = getattr(transformers, auto_class).from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def assert_equals_oracle(oracle, prompt, result, is_greedy, is_fp8):
    inputs = {}
    if oracle.config.is_encoder_decoder:
        inputs["input_ids"] = torch.tensor([prompt])
        prompt = [oracle.generation_config.decoder_start_token_id]
    if is_fp8:
        assert_rounded(None, prompt, result, oracle, is_greedy=is_greedy, **inputs)
        return
    output = result["output_ids"]
    inputs["decoder_input_ids" if inputs else "input_ids"] = torch.tensor([prompt + output[:-1]])
    expected = oracle(**inputs).logits[0, -len(output) :].log_softmax(-1)
    logprobs = torch.tensor([logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(logprobs, expected[range(len(output)), output], atol=TOLERANCE, rtol=0)
    assert not is_greedy or (logprobs > expected.amax(1) - TOLERANCE).all()


def assert_features_acted(case, stats):
    """The oracle shows it of adapters and the 8-bit cache. The statistics show it of these."""
    assert len(stats.get("ranks", [None])) == num_ranks_of(case)
    assert not stats["canary_faults"]
    assert not stats["compiles_after_start"]
    if F.DATA_PARALLEL in case:
        assert all(stats["steps_by_group"])
    if F.SPECULATION in case:
        assert stats["drafted_tokens"]
    if F.TWO_BATCH_OVERLAP in case and F.DISAGGREGATION not in case:  # a decode engine has no long step
        assert stats["step_forms"]["halves"]
    if F.HIERARCHICAL_CACHE in case:
        assert stats["cache_tiers"]["host"]["pages_cached"]
    if F.NO_RADIX_CACHE in case:
        assert not stats["pages_cached"]
    if F.QUANTISATION in case:
        assert any(op.startswith("quantised") for op in stats["kernels"])


def run_case(case, folder_of):
    """A batch of chunked prompts, every other one with an adapter, and the last with a grammar."""
    model = model_for(case)
    params = [fixed(8)] * 3 + [{"max_new_tokens": 12, "temperature": 0, "regex": PATTERN}]
    adapters = ["tuned", None, None, "tuned"] if F.LORA in case else [None] * 4
    with ExitStack() as stack:
        engine, generate = start_engines(stack, case, folder_of)
        results = generate(None, params, input_ids=PROMPTS, lora_path=adapters, return_logprob=True)
        assert_features_acted(case, engine.stats())

    assert re.fullmatch(PATTERN, results[-1]["text"])
    for prompt, adapter, result in zip(PROMPTS, adapters, results, strict=True):
        oracle = oracle_model(folder_of(model), auto_class_of(model), adapter and folder_of(model, "adapter"))
        assert_equals_oracle(oracle, prompt, result, is_greedy=result is not results[-1], is_fp8=F.FP8_CACHE in case)


def compiles_on_many_ranks(case):
    return F.TORCH_COMPILE in case and num_ranks_of(case) > 1


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in OPTION_CASES if not compiles_on_many_ranks(case)], ids=name_of)
def test_options_that_are_not_refused_work_together(case, folder_of):
    run_case(case, folder_of)


@pytest.mark.slow
@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("case", [case for case in MODEL_CASES if not compiles_on_many_ranks(case)], ids=name_of)
def test_options_that_are_not_refused_work_with_each_kind_of_model(case, folder_of):
    run_case(case, folder_of)


@pytest.mark.slow
@pytest.mark.sweep(sample=0)
@pytest.mark.parametrize("case", list(filter(compiles_on_many_ranks, OPTION_CASES + MODEL_CASES)), ids=name_of)
def test_options_that_are_not_refused_work_together_with_compiled_ranks(case, folder_of):
    """Every rank compiles its layers, which takes minutes on two cores. So only `make test-all` runs these."""
    run_case(case, folder_of)


def test_every_pair_of_options_runs_unless_it_or_what_it_needs_is_refused():
    uncovered = set()
    for pair in combinations(RUNNABLE, 2):
        if frozenset(pair) not in _COVERED and not refused_pair(with_needs(pair)):
            uncovered.add(frozenset(pair))
    assert uncovered == {
        frozenset({F.DRAFT_MODEL, F.DRAFT_HEAD}),  # two values of one option
        # Context parallelism is for sparse attention, which refuses trees.
        frozenset({F.PREFILL_CONTEXT_PARALLEL, F.DRAFT_TREES}),
        frozenset({F.PREFILL_CONTEXT_PARALLEL, F.DRAFT_HEAD}),  # tests/models/drafters has a sparse model's head
    }


def can_start(pair):
    """Whether the options and models above have both features."""
    return {pair.first, pair.second} <= set(OPTIONS).union(*MODELS.values())


@pytest.mark.parametrize(
    "pair", list(filter(can_start, REFUSED_PAIRS)), ids=lambda pair: f"{pair.first.name} {pair.second.name}".lower()
)
def test_a_refused_pair_is_refused_with_its_reason(pair, folder_of):
    features = with_needs({pair.first, pair.second})
    model = next(name for name, traits in MODELS.items() if features - set(OPTIONS) <= traits)
    options = options_for(features)
    if F.DRAFT_TREES in features:
        options["speculative_algorithm"] = "STANDALONE"
    if options.get("speculative_algorithm", "NGRAM") != "NGRAM":
        options["speculative_draft_model_path"] = folder_of("dense")
    with pytest.raises(tritium.InputError, match=f"excludes .*: {re.escape(pair.reason)}"):
        tritium.Engine(folder_of(model), **options)


def in_markdown(feature):
    is_option = re.fullmatch(r"\w+(=.*)?", feature.value)
    return f"`{feature.value}`" if is_option else feature.value


def test_the_docs_show_the_table():
    rows = [f"| {in_markdown(first)} | {in_markdown(second)} | {reason} |" for first, second, reason in REFUSED_PAIRS]
    table = "\n".join(["| Feature | Excludes | Because |", "| --- | --- | --- |", *rows, "\n"])
    assert table in DOCS_PAGE.read_text(), f"put this in {DOCS_PAGE.name}:\n{table}"
