# @package compute
defaults:
  - /compute/killarney/_site@_here_

gpu_type: h100
gpus_per_node: 4
cpus_per_gpu: 6
memory_gb_per_gpu: 240
