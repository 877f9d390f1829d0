"""Advantages and losses: pure functions, no I/O."""
