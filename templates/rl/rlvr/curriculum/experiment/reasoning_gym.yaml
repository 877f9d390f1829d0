# @package _global_
# Endless chains of sums from reasoning-gym, with more terms and more digits as the policy improves.

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

loop:
  strategy: difficulty
  make_task: {_target_: .gym.make_task, name: chain_sum}
  levels: 10

data: # With this strategy, only the part that is held out is used.
  train:
    _target_: .gym.tasks
    name: ${loop.make_task.name}
    count: 10000
    skew: 0.0
  eval: null

agent:
  instructions: Reason step by step, and put your final answer in \boxed{}.

reward:
  _target_: math

rollout:
  prompts_per_step: 64
  max_new_tokens: 1024

train:
  steps: 300
  lr: 1.0e-6
  micro_batch_tokens: 8192
  gradient_checkpointing: true

eval:
  every: 20
