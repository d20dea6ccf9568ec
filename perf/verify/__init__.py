"""`tritium verify`: a model against transformers, module by module."""
