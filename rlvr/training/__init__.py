"""Packing, the update and its state."""
