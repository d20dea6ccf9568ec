"""The formats in which a weight can lie in memory, one in each file.

A new format subclasses `WeightFormat` (base.py), and `allocate_format` (choice.py) says which blocks get it. A
*block* is a run of a weight's rows, as read from a checkpoint. docs/quantisation.md has all the steps.
"""
