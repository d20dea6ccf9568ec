"""The base classes of models with an image, audio or text encoder, and the processors of their inputs."""
