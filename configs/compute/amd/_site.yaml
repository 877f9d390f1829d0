# @package compute
# A SLURM cluster with AMD's MI300X, in its default partition. None of this has run on one: see docs/gpus.md.
scheduler: slurm
gpu_memory_gb: {mi300x: 192}
scratch: ${oc.env:SCRATCH,null}
wrappers:
  head: venv # with the ROCm builds; or container, with `image:` built from containers/rlvr-rocm.def
