"""The kinds of attention, their rotary embeddings, and the ways in which ranks share them."""
