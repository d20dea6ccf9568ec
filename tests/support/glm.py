"""Tiny models of GLM-4.5 to 4.7, each with a dense layer and then one with experts."""

from support import save_tiny
from support.latent import SIZES as LATENT_SIZES
from support.quantised import SIZES

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}


def save_glm(folder, **changes):
    return save_tiny(folder, "Glm4Moe", **SIZES | EXPERTS | changes)


def save_glm_flash(folder, **changes):
    """Its epsilon is the one that transformers gives the latents' norms in any case."""
    return save_tiny(folder, "Glm4MoeLite", **LATENT_SIZES | {"rms_norm_eps": 1e-6} | changes)
