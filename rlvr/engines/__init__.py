"""Tokens in, tokens out: the embedded engine and vLLM."""
