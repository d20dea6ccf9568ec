"""`tritium port`: drafts a model file from the nearest native family, and lists what is left to do.

`draft.py` chooses the family, `fit.py` measures how well a class fits a checkpoint, `edits.py` changes the copied code
so that it fits better, and `source.py` copies that code.
"""
