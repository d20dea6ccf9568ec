"""The core: it admits requests, and plans, launches and settles steps."""
