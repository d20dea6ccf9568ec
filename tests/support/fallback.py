"""Settings of tiny models that run through transformers."""

# Its code reads the router's counts in Python, so it cannot be traced.
JET_MOE = {"num_key_value_heads": 3, "kv_channels": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
