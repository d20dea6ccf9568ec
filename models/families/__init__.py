"""The native families. Each file is wiring, and uses what a plugin can use. `tritium port` prefers earlier ones."""

NAMES = ("llama", "mistral", "qwen", "gemma", "phi3", "smollm3", "gpt2", "gpt_oss", "bert")
