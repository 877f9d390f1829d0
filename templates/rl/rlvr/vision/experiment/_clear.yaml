# @package _global_
# Hydra merges mappings. An experiment that starts here inherits no key of SmolVLM's or of the generator's.
model:
  processor_args: null
data:
  train: null
