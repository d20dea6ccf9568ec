"""Matrix products: dense, quantised and LoRA."""
