"""Running a model that has no native file, from transformers' own code.

transformers' model is traced once without weights (tracing.py), as one rank sees it (sharding.py). tritium's blocks
replace its products and its attention (swapping.py), and the trace is cut into layers (cutting.py). The result is a
`Decoder` like any other (model.py). A model that cannot be traced runs as transformers' own object (whole.py).
check.py tries all of this on a tiny version of the model, and chooses.
"""
