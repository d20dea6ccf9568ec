"""The weights of layers: their shards, their formats, and how a checkpoint fills them."""
