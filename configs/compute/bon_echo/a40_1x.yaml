# @package compute
defaults:
  - /compute/bon_echo/_site@_here_

gpu_type: a40
gpus_per_node: 1
cpus_per_gpu: 8
memory_gb_per_gpu: 40
partition: a40
