"""`tritium compare` finds performance regressions between two result files, a history, or two git revisions.

`matching` selects comparable results, or `revisions` produces them. `shifts` and `history` measure how far each metric
has moved, `verdicts` judges that, and `report` prints it.
"""
