# @package compute
# What all presets for the Vector Institute's Bon Echo share. Its Linux is too old for vLLM's wheels.
scheduler: slurm
gpu_memory_gb: {a40: 48, a100: 80}
scratch: /scratch/ssd004/scratch/$USER
model_folder: /model-weights
setup:
  - type module >/dev/null 2>&1 || source /opt/lmod/lmod/init/bash
  - export MODULEPATH=$MODULEPATH:/opt/modulefiles:/pkgs/modulefiles:/pkgs/environment-modules
  - module load singularity-ce
wrappers:
  head: container
