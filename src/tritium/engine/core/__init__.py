"""The core: it admits requests, and plans, launches and settles steps.

To *settle* a step is to give its sampled tokens to the scheduler, as vLLM's `update_from_output` does.
"""
