"""What models with an image, audio or text encoder share: their base classes, and the processors of their inputs."""
