"""What a run shows and records: the terminal, metrics, episodes, uploads and the report.

A run writes only to its own directory. Langfuse, the trackers and the report all read from there, so they
work for a run on an offline node, and no server can slow a step.
"""
