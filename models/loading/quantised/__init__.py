"""Quantised checkpoints: what their configs declare, and how each method's tensors are decoded.

methods.py reads `quantization_config` into a `Scheme`. joining.py finds the tensors of each quantised weight, and has a
`Layout` (awq.py, gptq.py, scaled.py) decode them into a `QuantisedMatrix`. From there, models/weights/ takes over.
"""
