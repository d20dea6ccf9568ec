"""The C++ matrix products: with float, quantised and integer weights, and with LoRA adapters."""
