# As it stands, this trains on a laptop CPU in a few minutes. `--help` lists every key.
defaults:
  - algorithm: grpo
  - compute: local
  - requeue: "off"
  - _self_
  - experiment: null

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

loop: # the arguments of `train` in loop.py
  strategy: pass_rate # or difficulty, or uniform
  pool_by: level # pass_rate: tasks that agree in this column share a rate; null rates each by itself
  make_task: # difficulty: a function of a level and a random generator
    _target_: .tasks.make_task
  levels: 10

data:
  train: # or a JSONL file, or {hub: NAME}
    _target_: .tasks.tasks
    levels: ${loop.levels}
    count: 5000
    skew: 3.0 # Only 3% of these are of the four lowest levels, which the model sometimes solves.
  eval: # or null, to hold out a part of data.train
    _target_: .tasks.tasks
    levels: ${loop.levels}
    count: 100

agent:
  _target_: .agent.make_agent
  instructions: Answer briefly.

reward:
  _target_: gsm8k

rollout:
  prompts_per_step: 4
  group_size: 8
  max_prompt_tokens: 1024
  max_new_tokens: 12
  temperature: 1.0

train:
  steps: 20
  lr: 5.0e-5
  micro_batch_tokens: 1536

checkpoint:
  every: 10
  keep_last: 1

seed: 0
