"""Scores for episodes."""
