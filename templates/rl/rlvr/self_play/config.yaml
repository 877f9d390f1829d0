# As it stands, this trains on a laptop CPU in a few minutes. `--help` lists every key.
defaults:
  - algorithm: grpo
  - compute: local
  - requeue: "off"
  - _self_

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: # the proposer's prompts
    _target_: .roles.proposer_tasks
  eval: # tasks for the solver
    _target_: .roles.held_out_tasks

reward: # by each task's data_source
  _target_: route
  routes:
    proposer: .roles.unrated_proposal
    solver: gsm8k

rollout:
  prompts_per_step: 8 # proposals, and so at most as many tasks for the solver
  group_size: 8
  max_prompt_tokens: 1024
  max_new_tokens: 14
  temperature: 1.0

train:
  steps: 16
  lr: 2.0e-5
  micro_batch_tokens: 1536

checkpoint:
  every: 10
  keep_last: 1

seed: 0
