"""Identifies the time model, so that stored predictions can be told from those that it would make today."""

from hashlib import sha256
from pathlib import Path


def time_model_digest() -> str:
    """Return a digest of the time model's code and constants."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
