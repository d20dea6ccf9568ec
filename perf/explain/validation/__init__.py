"""Fits the time model to published H100 measurements and reports its error. See docs/prediction-accuracy.md."""
