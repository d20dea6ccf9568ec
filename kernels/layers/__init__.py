"""Ops that treat each token alone: norms, activations, rotary embedding and residual streams."""
