# This machine, now. compute.gpus_per_node=N uses N of its GPUs.
scheduler: local
