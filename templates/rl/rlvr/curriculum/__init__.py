"""RL on tasks that are neither too easy nor too hard for the policy as it is now."""
