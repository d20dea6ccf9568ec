"""Embedders and classifiers, against transformers and sentence-transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tritium
from support import EOS, HIDDEN, VOCAB, byte_tokenizer, oracle, prompt_of, save_tiny

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "How many people live in Berlin?",
    "Berlin has 3.5 million inhabitants.",
    "Ünïcödé, 北京 🙂",
    "",
    "word " * 200,
]


def saved(folder, name, **changes):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = kind.config_class(**sizes, vocab_size=VOCAB, max_position_embeddings=100, **changes)
    model, generator = kind(config).eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_("norm.weight" in name.lower(), 0.2, generator=generator)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.tensor(got), torch.as_tensor(expected), atol=tolerance, rtol=0)


def small(folder, **options):
    return tritium.Engine(folder, device="cpu", page_size=4, chunked_prefill_size=8, **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}),
        ("XLMRobertaForSequenceClassification", {"num_labels": 1, "pad_token_id": 7}),
        ("Qwen3ForSequenceClassification", {"num_labels": 2, "num_key_value_heads": 1, "pad_token_id": 7}),
        ("GPT2ForSequenceClassification", {"num_labels": 2}),
    ],
)
def test_a_classifier_gives_the_logits_of_transformers(tmp_path, name, changes):
    model, prompts = saved(tmp_path, name, **changes), [prompt_of(40), [9, 7, 7, 12, 7], [5], prompt_of(33)]
    types = [[int(i > 2) for i in range(len(ids))] if "Bert" in name else None for ids in prompts]
    with small(tmp_path, max_total_tokens=64) as engine:
        results = engine.encode(input_ids=prompts, token_type_ids=types)
        for ids, own, result in zip(prompts, types, results, strict=True):
            more = {"token_type_ids": torch.tensor([own])} if own else {}
            close(result["embedding"], model(torch.tensor([ids]), **more).logits[0])
        close(
            engine.score(prompts[1][:2], [prompts[1][2:]], apply_softmax=True),
            model(torch.tensor([prompts[1]])).logits.softmax(-1),
        )
        with pytest.raises(ValueError, match="call encode"):
            engine.generate("a")


@pytest.mark.parametrize("name", ["BertModel", "Qwen2Model"])
def test_every_pooling_mode_and_dense_module_matches_sentence_transformers(tmp_path, name):
    library = pytest.importorskip("sentence_transformers")
    saved(tmp_path, name, **{"num_key_value_heads": 1} if "Qwen" in name else {})
    modes = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
    dense = {"in_features": 6 * HIDDEN, "out_features": 10, "bias": True}
    files = {
        "modules.json": [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(["Transformer", "Pooling", "Dense", "Normalize"])
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN}
        | {f"pooling_mode_{mode}": True for mode in modes},
        "2_Dense/config.json": dense | {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"query": "Q: "}, "default_prompt_name": "query"},
    }
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(json.dumps(content))
    weights = {"linear.weight": torch.randn(10, 6 * HIDDEN) / 40, "linear.bias": torch.randn(10) / 4}
    save_file(weights, tmp_path / "2_Dense" / "model.safetensors")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = None
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path)
    texts = ["One Two", "a", "Long " * 30]
    expected = library.SentenceTransformer(str(tmp_path), device="cpu").encode(texts, batch_size=1)
    with small(tmp_path, allow_auto_truncate=True) as engine:
        close([each["embedding"] for each in engine.encode(texts)], expected)


def test_a_language_model_embeds_by_its_last_token_with_chunks_and_hits(engine, tiny):
    first, again = (engine.encode(input_ids=prompt_of(70), return_pooled_hidden_states=True) for _ in range(2))
    last = transformers.AutoModel.from_pretrained(tiny)(torch.tensor([prompt_of(70)])).last_hidden_state[0, -1].detach()
    for result in first, again:
        close(result["pooled_hidden_state"], last)
        close(result["embedding"], last / last.norm())
    assert (first["meta_info"]["cached_tokens"], again["meta_info"]["cached_tokens"]) == (0, 68)


def test_is_embedding_leaves_the_head_out(engine, tiny):
    with small(tiny, is_embedding=True) as headless:
        close(headless.encode("abc")["embedding"], engine.encode("abc")["embedding"])
        assert engine.stats()["weight_bytes"] - headless.stats()["weight_bytes"] == 4 * VOCAB * HIDDEN


@pytest.mark.parametrize("item_first", [False, True])
def test_score_gives_label_probabilities_and_computes_the_query_once(engine, tiny, item_first):
    query, items, labels = prompt_of(80), [prompt_of(1 + i, i + 1) for i in range(6)], [3, EOS, 9]
    before = engine.stats()["steps"]
    got = engine.score(query, items, labels, item_first=item_first)
    computed = sum(each["tokens"] for each in engine.step_records() if each["step"] > before)
    expected = torch.stack([oracle(tiny, item + query if item_first else query + item)[-1, labels] for item in items])
    close(torch.tensor(got).log().tolist(), expected)
    close(engine.score(query, items, labels, True, item_first), expected.softmax(-1))
    assert computed == (6 if item_first else 1) * 80 + 21


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.rerank("q", ["d"]), "cross-encoder"),
        (lambda engine: engine.score("q", ["a"]), "label_token_ids"),
        (lambda engine: engine.score("q", ["a"], [VOCAB]), r"label_token_ids\[0\]"),
        (lambda engine: engine.score("q", [[1]], [1]), r"items\[0\] must be a string"),
        (lambda engine: engine.encode(), "exactly one of prompt and input_ids"),
        (lambda engine: engine.encode("a" * 200), "has 200 tokens"),
        (lambda engine: engine.encode(input_ids=[1, 2], token_type_ids=[0]), "1 entries for 2 tokens"),
        (lambda engine: engine.encode(input_ids=[1], token_type_ids=[1]), r"token_type_ids\[0\]"),
        (lambda engine: engine.encode("a", temperature=1), "unknown argument"),
    ],
)
def test_bad_calls_name_their_cause(engine, call, message):
    with pytest.raises(ValueError, match=message):
        call(engine)


def test_an_unknown_pooling_module_is_refused(tmp_path):
    save_tiny(tmp_path)
    kinds = [{"path": "", "type": "x.Transformer"}, {"path": ".", "type": "x.Pooling"}, {"path": "", "type": "x.LSTM"}]
    (tmp_path / "modules.json").write_text(json.dumps(kinds))
    with pytest.raises(ValueError, match="module LSTM is not supported"):
        small(tmp_path)


@pytest.mark.hub
def test_minilm_matches_sentence_transformers():
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu")
    with tritium.Engine(MINILM, device="cpu", allow_auto_truncate=True) as engine:
        texts = [*TEXTS, "word " * 400]
        close([each["embedding"] for each in engine.encode(texts)], expected.encode(texts), 1e-5)


@pytest.mark.hub
def test_the_ms_marco_cross_encoder_matches_sentence_transformers():
    expected = pytest.importorskip("sentence_transformers").CrossEncoder(MARCO, device="cpu")
    with tritium.Engine(MARCO, device="cpu") as engine:
        close(engine.rerank(TEXTS[0], TEXTS), expected.predict([(TEXTS[0], each) for each in TEXTS]))
        assert engine.rerank("q", []) == []


def test_a_checkpoint_as_sentence_transformers_saves_it_today(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    saved(tmp_path, "BertModel")
    (tmp_path / "chat_template.jinja").unlink()
    first = modules.Transformer(str(tmp_path), max_seq_length=30)
    first.tokenizer.pad_token = first.tokenizer.eos_token
    stages = [first, modules.Pooling(HIDDEN), modules.Dense(HIDDEN, HIDDEN, use_residual=True)]
    library.SentenceTransformer(modules=stages, truncate_dim=20, device="cpu").save(str(tmp_path / "st"))
    texts = ["One", "Long " * 15]
    with small(tmp_path / "st", allow_auto_truncate=True) as engine:
        expected = library.SentenceTransformer(str(tmp_path / "st"), device="cpu").encode(texts, batch_size=1)
        close([each["embedding"] for each in engine.encode(texts)], expected)
    listed = tmp_path / "st" / "modules.json"
    listed.write_text(listed.read_text().replace('.Pooling"', '.CNN"'))
    with pytest.raises(ValueError, match="must begin with Transformer and Pooling"):
        small(tmp_path / "st")
