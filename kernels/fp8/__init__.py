"""Products of FP8 weights with FP8 activations (W8A8), and the ops that round the activations."""
