"""The default loops, for templates without a `loop.py` of their own."""
