"""GRPO on questions about pictures."""
