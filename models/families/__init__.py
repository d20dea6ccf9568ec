"""The model families that have a native file. Each file only wires shared layers together.

The registry imports the modules that are listed here. Among families that fit a checkpoint equally well,
`tritium port` starts from the one that is listed first.
"""

NAMES = (
    "dense.llama",
    "dense.mistral",
    "dense.qwen",
    "dense.gemma",
    "dense.phi3",
    "dense.smollm3",
    "dense.gpt2",
    "mixtures.gpt_oss",
    "mixtures.deepseek",
    "mixtures.deepseek_sparse",
    "mixtures.longcat",
    "mixtures.llama4",
    "mixtures.glm4_moe",
    "mixtures.minimax_m2",
    "mixtures.mimo",
    "encoders.bert",
    "hybrids.mamba",
    "hybrids.nemotron_h",
    "hybrids.pure_mamba",
    "hybrids.lfm2",
    "hybrids.granite",
    "hybrids.qwen3_next",
    "hybrids.kimi_linear",
    "mixtures.deepseek_v4",
    "mixtures.gemma4",
    "hybrids.qwen4",
)

# Multimodal models and encoder-decoders.
WITH_ENCODERS = (
    "multimodal.qwen_vl",
    "multimodal.qwen4",
    "multimodal.smolvlm",
    "multimodal.kimi_k25",
    "multimodal.gemma3",
    "multimodal.gemma4",
    "multimodal.llama4",
    "multimodal.mistral3",
    "multimodal.qwen_audio",
    "encoders.whisper",
    "encoders.t5",
)
