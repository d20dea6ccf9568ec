"""`encode`'s results, and `rerank` and `score`, which are made of other calls."""

from collections.abc import Sequence
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

import torch

from tritium import values
from tritium.errors import EngineError, InputError

if TYPE_CHECKING:
    from tritium.engine.api import Engine


def encoded(output: Any, with_states: bool) -> dict[str, Any]:
    """The embedding of a request that was aborted is None."""
    meta = {name: value for name, value in output["meta_info"].items() if name != "completion_tokens"}
    names = ("embedding", "pooled_hidden_state")[: 1 + with_states]
    return {**{name: output.get(name) for name in names}, "meta_info": meta, "index": output["index"]}


def rerank(engine: "Engine", query: Any, documents: Any) -> list[float]:
    if engine.input_processor.task != "classify":
        raise InputError("rerank needs a cross-encoder (ForSequenceClassification); for this model use encode or score")
    documents = [values.text(f"documents[{i}]", each) for i, each in enumerate(_listed("documents", documents))]
    results = _finished(engine.encode([values.text("query", query)] * len(documents), text_pair=documents))
    logits = [each["embedding"] for each in results]
    if logits and len(logits[0]) > 2:
        raise InputError(f"this classifier has {len(logits[0])} labels, so no one score; use encode with text_pair")
    return [each[0] if len(each) == 1 else each[1] - each[0] for each in logits]


def score(
    engine: "Engine", query: Any, items: Any, labels: Any, apply_softmax: Any, item_first: Any
) -> list[list[float]]:
    """The items run together, and the prefix cache computes the pages of the query once for all of them."""
    input_processor, is_text = engine.input_processor, isinstance(query, str)
    apply_softmax, item_first = values.flag("apply_softmax", apply_softmax), values.flag("item_first", item_first)

    def checked(field: str, given: Any) -> Any:
        return values.text(field, given) if is_text else values.token_ids(field, given, input_processor.vocab_size)

    query = checked("query", query)
    items = [
        checked(f"items[{i}]", each)
        for i, each in enumerate(_listed("items", [items] if isinstance(items, str) else items))
    ]
    prompts: dict[str, Any] = {
        "prompt" if is_text else "input_ids": [each + query if item_first else query + each for each in items]
    }
    if input_processor.task == "embed" or (input_processor.task == "classify") != (labels is None):
        raise InputError("score needs a language model and label_token_ids, or a classifier and none")
    if labels is not None and not (labels := values.token_ids("label_token_ids", labels, input_processor.vocab_size)):
        raise InputError("label_token_ids is empty")
    if not items:
        return []
    if labels is None:
        found = torch.tensor([each["embedding"] for each in _finished(engine.encode(**prompts))])
        return (found.softmax(-1) if apply_softmax else found).tolist()
    params = {"max_new_tokens": 1, "min_new_tokens": 0, "temperature": 0, "repetition_penalty": 1}
    results = _finished(
        engine.generate(**prompts, sampling_params=params, return_logprob=True, token_ids_logprob=labels)
    )
    triples = (each["meta_info"]["output_token_ids_logprobs"][0] for each in results)
    found = torch.tensor([[logprob for logprob, _, _ in each] for each in triples], dtype=torch.float64)
    return (found.softmax(-1) if apply_softmax else found.exp()).tolist()


def _listed(field: str, given: Any) -> Sequence[Any]:
    if not isinstance(given := given.tolist() if hasattr(given, "tolist") else given, list | tuple):
        raise InputError(f"{field} must be a list, got {brief(given)}")
    return given


def _finished(results: list[Any]) -> list[Any]:
    """A list of numbers has no place for a reason."""
    for i, result in enumerate(results):
        if (reason := result["meta_info"]["finish_reason"])["type"] == "abort":
            raise EngineError(f"entry {i} has no score: {reason['message']}")
    return results
