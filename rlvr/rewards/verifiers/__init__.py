"""Rewards that compare the answer in a reply with a reference."""
