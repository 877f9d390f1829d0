"""Keep a submitted run going without a person: see that an attempt has ended or hangs, and start another."""
