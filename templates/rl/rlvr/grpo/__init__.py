"""GRPO on tasks whose answers can be checked."""
