"""Reranking and scoring: the ordinary requests that each is made of, and the scores that their results give.

Nothing here runs a request. `Engine` and the server each run `requests` in their own way, and then call `scores`.
"""

from collections.abc import Sequence
from reprlib import repr as brief
from typing import Any

import torch

from tritium import values
from tritium.engine.frontend.arguments import Arguments, EncodeArguments, split_call
from tritium.engine.frontend.model_info import ModelInfo
from tritium.engine.frontend.output_processor import Output
from tritium.errors import EngineError, InputError

# One greedy token, whatever the checkpoint recommends, so that its logprobs are the model's own.
_ONE_PLAIN_TOKEN = {"max_new_tokens": 1, "min_new_tokens": 0, "temperature": 0, "repetition_penalty": 1}


def encode_result(output: Output, with_pooled_state: bool) -> dict[str, Any]:
    """Return a request's result as `encode` gives it. The embedding of a request that was aborted is None."""
    result: dict[str, Any] = {"embedding": output.get("embedding")}
    if with_pooled_state:
        result["pooled_hidden_state"] = output.get("pooled_hidden_state")
    result["meta_info"] = {name: value for name, value in output["meta_info"].items() if name != "completion_tokens"}
    result["index"] = output["index"]
    return result


class Reranking:
    """Scores documents for a query with a cross-encoder. `shared` holds arguments that all the requests have."""

    def __init__(self, model: ModelInfo, query: Any, documents: Any, **shared: Any) -> None:
        if model.task != "classify":
            raise InputError(
                "rerank needs a cross-encoder (ForSequenceClassification); for this model use encode or score"
            )
        documents = _as_list("documents", documents)
        documents = [values.text(f"documents[{index}]", document) for index, document in enumerate(documents)]
        queries = [values.text("query", query)] * len(documents)
        self.requests: Sequence[EncodeArguments] = []
        if documents:
            self.requests = split_call({"prompt": queries, "text_pair": documents, **shared}, EncodeArguments).prompts

    def scores(self, outputs: list[Output]) -> list[float]:
        """Return each document's logit. With two labels it is the second logit minus the first."""
        _check_none_aborted(outputs)
        scores = []
        for output in outputs:
            logits = output["embedding"]
            if len(logits) > 2:
                raise InputError(
                    f"this classifier has {len(logits)} labels, so no one score; use encode with text_pair"
                )
            scores.append(logits[0] if len(logits) == 1 else logits[1] - logits[0])
        return scores


class Scoring:
    """Scores items for a query: by the probabilities of label tokens, or by a classifier's logits.

    The items run together, and the prefix cache computes the pages of the query once for all of them. `shared` holds
    arguments that all the requests have.
    """

    def __init__(
        self,
        model: ModelInfo,
        query: Any,
        items: Any,
        label_token_ids: Any,
        apply_softmax: Any,
        item_first: Any,
        **shared: Any,
    ) -> None:
        self.apply_softmax = values.flag("apply_softmax", apply_softmax)
        prompts = _join_prompts(query, items, values.flag("item_first", item_first), model.vocab_size)
        self.is_classifier = model.task == "classify"
        if model.task == "embed" or self.is_classifier != (label_token_ids is None):
            raise InputError("score needs a language model and label_token_ids, or a classifier and none")

        arguments = {"prompt" if isinstance(query, str) else "input_ids": prompts, **shared}
        if not self.is_classifier:
            labels = values.token_ids("label_token_ids", label_token_ids, model.vocab_size)
            if not labels:
                raise InputError("label_token_ids is empty")
            arguments |= {"sampling_params": _ONE_PLAIN_TOKEN, "return_logprob": True, "token_ids_logprob": labels}

        self.requests: Sequence[Arguments | EncodeArguments] = []
        if prompts and self.is_classifier:
            self.requests = split_call(arguments, EncodeArguments).prompts
        elif prompts:
            self.requests = split_call(arguments, Arguments).prompts

    def scores(self, outputs: list[Output]) -> list[list[float]]:
        """Return a score for each item and label."""
        _check_none_aborted(outputs)
        if not outputs:
            return []
        if self.is_classifier:
            logits = torch.tensor([output["embedding"] for output in outputs])
            return (logits.softmax(-1) if self.apply_softmax else logits).tolist()
        rows = []
        for output in outputs:
            first_position = output["meta_info"]["output_token_ids_logprobs"][0]
            rows.append([logprob for logprob, _, _ in first_position])
        logprobs = torch.tensor(rows, dtype=torch.float64)
        return (logprobs.softmax(-1) if self.apply_softmax else logprobs.exp()).tolist()


def _join_prompts(query: Any, items: Any, item_first: bool, vocab_size: int) -> list[Any]:
    """Return the query joined with each item. They are all texts, or all lists of token ids."""
    is_text = isinstance(query, str)

    def checked(field: str, value: Any) -> Any:
        return values.text(field, value) if is_text else values.token_ids(field, value, vocab_size)

    query = checked("query", query)
    items = [items] if isinstance(items, str) else _as_list("items", items)
    items = [checked(f"items[{index}]", item) for index, item in enumerate(items)]
    return [item + query if item_first else query + item for item in items]


def _as_list(field: str, value: Any) -> Sequence[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise InputError(f"{field} must be a list, got {brief(value)}")
    return value


def _check_none_aborted(outputs: list[Output]) -> None:
    """Raise if a request was aborted, since a list of scores has no place for a finish reason."""
    for index, output in enumerate(outputs):
        reason = output["meta_info"]["finish_reason"]
        if reason and reason["type"] == "abort":
            raise EngineError(f"entry {index} has no score: {reason['message']}")
