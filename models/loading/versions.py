"""The releases of transformers that native families need: it supplies their configs, and `verify`'s reference."""

import transformers

from tritium.errors import InputError

# The first release with each model type, for those that came in the 5 series.
FIRST_RELEASES = {
    **dict.fromkeys(("glm_moe_dsa", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "5.2"),
    "deepseek_v4": "5.8",
    "deepseek_v32": "5.11",
}


def lacking(model_type: str) -> str | None:
    """The release that a native family needs, if the installed one does not have its model type."""
    return None if model_type in transformers.CONFIG_MAPPING else FIRST_RELEASES.get(model_type)


def require(model_type: str) -> None:
    if release := lacking(model_type):
        raise InputError(
            f"model_type {model_type!r} needs transformers {release} or later, and {transformers.__version__} is "
            "installed: pip install --upgrade transformers"
        )
