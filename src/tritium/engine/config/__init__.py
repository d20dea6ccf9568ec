"""An engine's options, and which of them work together."""
