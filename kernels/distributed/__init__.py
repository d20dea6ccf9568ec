"""Collectives between ranks, and the ops that go before and after them."""
