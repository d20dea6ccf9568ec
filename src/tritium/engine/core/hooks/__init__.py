"""Step hooks: the work that features do around a step."""
