"""The model families that have a native file. Each file only wires shared layers together.

The registry imports the modules that are listed here. Among families that fit a checkpoint equally well,
`tritium port` starts from the one that is listed first.
"""

NAMES = (
    "llama",
    "mistral",
    "qwen",
    "gemma",
    "phi3",
    "smollm3",
    "gpt2",
    "gpt_oss",
    "deepseek",
    "deepseek_sparse",
    "longcat",
    "bert",
    "mamba_hybrids",
    "qwen_hybrids",
    "deepseek_v4",
)

# Multimodal models and encoder-decoders.
WITH_ENCODERS = ("qwen_vl", "smolvlm", "gemma_vision", "qwen_audio", "whisper", "t5")
