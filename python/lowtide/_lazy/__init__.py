"""Outputs that chunking has removed, as tensors that compute themselves when they are read."""
