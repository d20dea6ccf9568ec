"""Pictures, video and sound as users give them, decoded within stated limits. Nothing here knows a model."""
