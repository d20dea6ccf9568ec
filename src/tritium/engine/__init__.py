"""The engine: options, the step loop and the public calls."""
