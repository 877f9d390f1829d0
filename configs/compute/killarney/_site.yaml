# @package compute
# What all presets for the Vector Institute's Killarney share.
scheduler: slurm
scratch: /scratch/$USER
model_folder: /model-weights
wrappers:
  head: venv
