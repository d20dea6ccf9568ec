"""Quantised checkpoints: what their configs declare, and how each method's tensors are decoded.

methods.py reads `quantization_config` into a `Scheme`, with modelopt.py and compressed.py for the two longest methods.
joining.py finds the tensors of each quantised weight, and has a `Layout` (awq.py, gptq.py, scaled.py) decode them into
a `QuantisedMatrix`. window.py finds the parts of them that one rank needs. From there, models/weights/ takes over.

Four words are kept apart. A `Scheme` is a whole model's quantisation, as its config declares it. A `Form` is one
weight's quantisation type: the kind of its codes (the stored low-bit values), its group size, and whether it has zero
points. A `Layout` is how a checkpoint stores such a weight. A *format* (`WeightFormat`) is how a weight lies in memory
once it is loaded.
"""
