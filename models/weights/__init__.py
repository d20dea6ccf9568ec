"""The weights of layers: their shards, their formats, and how a checkpoint fills them.

`Weight` (weight.py) is the one way to a matrix, for dense layers and experts alike. Loading, quantising at load,
updating and adapters all go through it. How its values lie in memory is up to its format, and formats/ has a file for
each. Parameters that are not matrices, such as biases and norms, are filled through a `Slot` (slots.py).

A *format* is the way in which a weight lies in memory: plain, packed or quantised. A *slot* is the rule for filling a
parameter from a checkpoint's tensor.
"""
