"""Fetch and load models, apply their chat templates, and probe fast paths against their own forward pass."""
