"""The run directory: its lock, checkpoints and provenance."""
