"""Quantised checkpoints: what their configs declare, and how each method's tensors are decoded.

schemes.py reads `quantization_config`. joining.py finds the tensors of each quantised weight, and has one of the
layouts (awq.py, gptq.py, scaled.py) decode them into a `QuantisedMatrix`. From there, models/weights/ takes over.
"""
