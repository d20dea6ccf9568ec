"""Decoders that also read images, video or audio."""
