"""The run directory: its layout, its owner, its status, its checkpoints and the record of its launches."""
