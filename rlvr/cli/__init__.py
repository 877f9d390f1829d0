"""The `rlvr` command."""
