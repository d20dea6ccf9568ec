"""Fetches and decodes images, video and audio as users give them, within stated limits. Nothing here knows a model."""
