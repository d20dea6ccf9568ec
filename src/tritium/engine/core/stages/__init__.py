"""Admission stages: what a request may have to wait for before the scheduler sees it.

Their interface is in engine/core/admission.py. One more, `PageStage`, is in engine/kv_transfer/stage.py.

`AdapterStage`, in adapters.py, is a short one to copy.
"""
