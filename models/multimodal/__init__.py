"""Models with an encoder for images, video, audio or text."""
