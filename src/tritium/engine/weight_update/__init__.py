"""New weights for a running engine, and lending its memory to a trainer."""
