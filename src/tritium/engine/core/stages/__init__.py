"""Admission stages: what a request may have to wait for before the scheduler sees it."""
