# @package compute
defaults:
  - /compute/amd/_site@_here_

gpu_type: mi300x
gpus_per_node: 1
cpus_per_gpu: 12
memory_gb_per_gpu: 220
