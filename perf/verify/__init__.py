"""`tritium verify`: compares a model with transformers, module by module."""
