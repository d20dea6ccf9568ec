"""Ops that prepare a step: lowering, gather and scatter, M-RoPE positions and page copies."""
