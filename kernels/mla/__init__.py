"""Multi-head latent attention (MLA), as in DeepSeek's models."""
