# @package compute
defaults:
  - /compute/bon_echo/_site@_here_

gpu_type: a100
gpus_per_node: 4
cpus_per_gpu: 16
memory_gb_per_gpu: 80
partition: a100
