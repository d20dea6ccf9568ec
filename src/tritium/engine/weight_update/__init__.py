"""Replaces a running engine's weights, and releases its memory for a trainer.

A call goes from `WeightUpdates` (api.py) to the `Updater` (updater.py), which sends commands (commands.py) to each
device's `WeightUpdateWorker` (worker.py). That matches the tensors to the model's slots (matching.py), holds them in
host memory (staging.py), and has each `Weight` take its part between two steps.
"""
