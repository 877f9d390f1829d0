"""Files, concurrency and the base of every config section. Nothing here knows about RL."""
