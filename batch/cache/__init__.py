"""Bookkeeping for the KV cache: pages, the radix cache, recurrent states and the tiers below the device."""
