"""Reading a checkpoint: its files, its config, its tokenizer and its weights.

Start with `Checkpoint` (checkpoint.py) and `load_model` (loader.py).
"""
