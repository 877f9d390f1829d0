# @package compute
defaults:
  - /compute/killarney/_site@_here_

gpu_type: l40s
gpus_per_node: 4
cpus_per_gpu: 16
memory_gb_per_gpu: 120
