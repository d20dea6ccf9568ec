"""Mixtures of experts: the router, grouping tokens by expert, and the experts' matrix products."""
