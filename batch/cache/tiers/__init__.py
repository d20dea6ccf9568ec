"""The prefix cache below the device: host memory, and storage."""
