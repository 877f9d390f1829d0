# @package compute
# Any SLURM cluster. Copy this to ~/.config/rlvr/compute/CLUSTER/NAME.yaml, and fill it in.
scheduler: slurm
nodes: 1
gpus_per_node: 1
gpu_type: null # `sinfo -o '%P %G'` lists partitions and GPU types
gpu_memory_gb: null # such as 80, or {a100: 40, h100: 80}; a launch that cannot fit is then refused
partition: null
cpus_per_gpu: 8
memory_gb_per_gpu: 64
time_limit_minutes: 180
scratch: ${oc.env:SCRATCH,null} # for runs and downloads; every node must see it
model_folder: null # the site's own copies of models
setup: [] # such as "module load apptainer"
wrappers:
  head: venv # or container, with `image:` set
