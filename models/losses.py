"""The record of what a model cannot do that native models can."""

from typing import NamedTuple

_LABELS = {
    "graphs": "graphs",
    "compilation": "compilation",
    "tensor_parallel": "tensor parallelism",
    "pipeline": "pipeline parallelism and split prefill",
    "quantisation": "quantisation",
    "lora": "LoRA",
    "draft_heads": "EAGLE heads",
    "images": "images",
}


class Losses(NamedTuple):
    """For each feature, the reason that a model lacks it. The reason is empty if the model has the feature."""

    graphs: str = ""
    compilation: str = ""
    tensor_parallel: str = ""
    pipeline: str = ""  # running a range of layers, which split prefill needs too
    quantisation: str = ""
    lora: str = ""
    draft_heads: str = ""
    images: str = ""  # of a model that has an image encoder

    @staticmethod
    def everything(reason: str) -> "Losses":
        """Return the record of a model that lacks all of these features for one reason."""
        return Losses(*[reason] * len(Losses._fields))

    def sentences(self) -> list[str]:
        """Return a sentence for each reason, which names the features that it costs."""
        labels_by_reason: dict[str, list[str]] = {}
        for field, reason in self._asdict().items():
            if reason:
                labels_by_reason.setdefault(reason, []).append(_LABELS[field])
        return [f"It loses {', '.join(labels)}: {reason}." for reason, labels in labels_by_reason.items()]
