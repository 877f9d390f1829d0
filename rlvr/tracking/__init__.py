"""What a run shows and records: the terminal, metrics and episodes."""
