"""Recurrent layers: Mamba-2, the gated delta rule, and the convolution before them."""
