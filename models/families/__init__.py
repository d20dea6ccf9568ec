"""The native families. Each file is wiring. `tritium port` prefers earlier ones."""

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
WITH_ENCODERS = ("qwen_vl", "smolvlm", "gemma_vision", "qwen_audio", "whisper", "t5")
