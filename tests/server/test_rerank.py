"""Reranking in Cohere's and Jina's formats. The requests are those that their clients and LiteLLM send."""

import pytest
import torch
import transformers

from support import CONTEXT, byte_tokenizer, save_tiny
from support.server import serving

DOCUMENTS = ["one", "a second", "and the third"]


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("cross_encoder"))
    torch.manual_seed(0)
    model = transformers.LlamaForSequenceClassification(transformers.AutoConfig.from_pretrained(path, num_labels=1))
    model.save_pretrained(path)
    return path, model.eval()


@pytest.fixture(scope="module")
def site(cross_encoder):
    with serving(cross_encoder[0]) as site:
        yield site


@pytest.fixture
def relevance(cross_encoder):
    """Gives transformers' score of a document for the query "q"."""

    @torch.no_grad()
    def score(document):
        ids = byte_tokenizer()("q", document, truncation=True, max_length=CONTEXT, return_tensors="pt")["input_ids"]
        return pytest.approx(float(cross_encoder[1](ids).logits.sigmoid()), abs=1e-5)

    return score


def rerank(site, path, documents, headers=None, **fields):
    status, body = site.ask(path, {"model": "any", "query": "q", "documents": documents, **fields}, **headers or {})
    assert status == 200, body
    return body


@pytest.mark.parametrize(
    ("path", "headers", "has_documents"),
    [
        ("/rerank", {}, True),
        ("/v2/rerank", {}, False),
        ("/v1/rerank", {"X_Fern_SDK_Name": "cohere"}, True),
        ("/v1/rerank", {"User_Agent": "litellm/1.115.1"}, True),
    ],
)
def test_the_best_documents_come_first_with_scores_from_0_to_1(site, relevance, path, headers, has_documents):
    body = rerank(site, path, DOCUMENTS, headers, top_n=2)
    best = sorted(DOCUMENTS, key=lambda document: -relevance(document).expected)[:2]
    assert [DOCUMENTS[result["index"]] for result in body["results"]] == best
    for result, document in zip(body["results"], best, strict=True):
        assert result["relevance_score"] == relevance(document)
        assert result.get("document") == ({"text": document} if has_documents else None)
    num_tokens = sum(1 + len(document) for document in DOCUMENTS)
    assert body["usage"]["total_tokens"] == body["meta"]["tokens"]["input_tokens"] == num_tokens


def test_other_clients_of_v1_keep_sglangs_list(site):
    assert [set(result) for result in rerank(site, "/v1/rerank", ["a"])] == [
        {"score", "index", "meta_info", "document"}
    ]


@pytest.mark.parametrize(
    ("document", "fields", "read"),
    [
        ({"text": "abc", "url": "u"}, {}, "abc"),
        ({"title": "t", "year": 1, "text": "abc"}, {"rank_fields": ["year", "title", "author"]}, "year: 1\ntitle: t"),
        ("abcdef", {"max_tokens_per_doc": 4}, "abcd"),
        ("abc" * CONTEXT, {}, "abc" * CONTEXT),
    ],
    ids=["object", "rank_fields", "max_tokens_per_doc", "longer than the context"],
)
def test_what_the_model_reads_of_a_document(site, relevance, document, fields, read):
    (result,) = rerank(site, "/rerank", [document], **fields)["results"]
    assert result["relevance_score"] == relevance(read)
    assert result["document"] == (document if isinstance(document, dict) else {"text": document})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"documents": ["a", {"image": "x"}]}, "documents[1]: it has none of the fields ['text']"),
        ({"documents": [{"text": 1}]}, "documents[0]: text must be"),
        ({"documents": ["a" * CONTEXT], "truncation": False}, f"holds {CONTEXT}"),
        ({"documents": ["a"], "return_embeddings": True}, "return_embeddings is not supported"),
    ],
)
def test_what_cannot_be_ranked_is_refused(site, fields, cause):
    status, body = site.ask("/v2/rerank", {"query": "q", **fields})
    assert status == 400 and cause in body["error"]["message"]
