"""Predicts how long a Triton launch takes on a GPU that need not be present.

`analysis.analyse` builds the kernel and gathers facts about it: `sass` reads its machine code, and `programs` follows
its index arithmetic for every program. `timing.time_launch` turns those facts and a `chip.Chip` into a time.
"""
