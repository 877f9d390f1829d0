"""Agents play episodes through the gateway, which records their tokens."""
