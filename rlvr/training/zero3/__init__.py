"""`train.backend=deepspeed`: ZeRO-3 in place of FSDP2.

`backend` is the adapter, and `engine` is all that calls DeepSpeed. ZeRO-3 keeps a flat range of each weight
on a rank. `partitions` writes those in FSDP2's checkpoint format, and `offload` moves them to the host.
"""
