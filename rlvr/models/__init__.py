"""Fetching and loading models, their chat formats, and the probes that check a fast path."""
