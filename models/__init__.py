"""The model registry, the loader, shared layers and one file per family."""
