# @package compute
# What all presets for the Vector Institute's Killarney share.
scheduler: slurm
gpu_memory_gb: {l40s: 48, h100: 80}
scratch: /scratch/$USER
model_folder: /model-weights
wrappers:
  head: venv
