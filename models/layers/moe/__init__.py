"""A mixture of experts: its router, its experts, and how tokens reach them on other ranks."""
