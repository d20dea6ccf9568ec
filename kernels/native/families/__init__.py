"""The C++ kernels that only some families of models need: for experts' routing, latent attention and recurrences."""
