"""A run's records as Langfuse traces. The driver never imports this; its uploader does.

`sender` reads the records, `traces` and `spans` turn them into traces, `server` sends those, and `ledger`
remembers what has been sent.
"""
