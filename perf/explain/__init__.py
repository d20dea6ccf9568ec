"""`tritium explain`: what an op's implementation builds, and how long it should take, without a GPU."""
