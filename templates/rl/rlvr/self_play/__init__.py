"""Self-play: one policy proposes tasks and solves them."""
