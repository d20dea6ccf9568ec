"""The prediction heads of speculative decoding: EAGLE, EAGLE3 and multi-token prediction."""
