"""`Run` and its verbs: starting the parts, the update step, weight sync, evaluation and stopping."""
