"""Find out what a SLURM cluster offers this user, and choose presets for it. `rlvr init` writes them.

`survey` and `accounts` read SLURM's commands. `gpu_models` and `gpu_kinds` sort the GPUs into kinds that a
job can ask for. `presets` picks a partition, an account and a size for each. Nothing here changes a file.
"""
