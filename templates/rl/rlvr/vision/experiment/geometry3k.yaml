# @package _global_
# Geometry problems with diagrams (Lu et al., 2021), sized for one node of 8 GPUs of 80 GB.
defaults:
  - _clear
  - _self_

model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  processor_args: # These count pixels, of which 784 make a token: from 64 to 1,024 tokens for a diagram.
    size: {shortest_edge: 50176, longest_edge: 802816}

data:
  train:
    hub: hiyouga/geometry3k
    eval_split: test

agent:
  instructions: Solve the problem step by step. End your reply with the final answer in \boxed{}.

reward:
  _target_: math

algorithm:
  kl_coef: 0.01

rollout:
  prompts_per_step: 512
  group_size: 5
  max_prompt_tokens: 2048
  max_new_tokens: 2048

train:
  steps: 60 # about 15 epochs
  lr: 1.0e-6
  mini_batches: 4
  micro_batch_tokens: 16384
  gradient_checkpointing: true

eval:
  every: 5
  limit: null

checkpoint:
  every: 10
  keep_last: 2
