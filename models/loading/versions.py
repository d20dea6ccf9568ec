"""The releases of transformers that native families need: it supplies their configs, and `verify`'s reference."""

import transformers

from tritium.errors import InputError

# The first release with each model type, for those that came in the 5 series.
FIRST_RELEASES = {
    "glm_moe_dsa": "5.2",
    "qwen3_5": "5.2",
    "qwen3_5_text": "5.2",
    "qwen3_5_moe": "5.2",
    "qwen3_5_moe_text": "5.2",
    "deepseek_v4": "5.8",
    "deepseek_v32": "5.11",
    # These came after 5.17, and have been run only with this release.
    **dict.fromkeys(("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), "5.27"),
}


def missing_release(model_type: str) -> str | None:
    """Return the release that a native family needs, or None if the installed one has its model type."""
    if model_type in transformers.CONFIG_MAPPING:
        return None
    return FIRST_RELEASES.get(model_type)


def require_release(model_type: str) -> None:
    """Refuse a native family's model type that the installed transformers is too old for."""
    release = missing_release(model_type)
    if release is not None:
        raise InputError(
            f"model_type {model_type!r} needs transformers {release} or later, and {transformers.__version__} is "
            "installed: pip install --upgrade transformers"
        )
