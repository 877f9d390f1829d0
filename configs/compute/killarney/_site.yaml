# @package compute
# What all presets for the Vector Institute's Killarney share.
scheduler: slurm
gpu_memory_gb: {l40s: 48, h100: 80}
scratch: /scratch/$USER
model_folder: /model-weights
setup: # Apptainer serves the container wrapper, and the images of the sandbox.
  - if type module >/dev/null 2>&1; then module load apptainer; fi
wrappers:
  head: venv
