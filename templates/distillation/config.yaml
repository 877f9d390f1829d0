# As it stands, this trains on a laptop CPU in a few minutes. `--help` lists every key.
defaults:
  - algorithm: distill # or grpo, for the task's reward beside the teacher
  - compute: local
  - requeue: "off"
  - _self_
  - experiment: null

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

models:
  teacher:
    name: HuggingFaceTB/SmolLM2-360M-Instruct # or a finished run
    replicas: 0 # 0 puts it on the trainer's ranks; more are vLLM servers on GPUs of their own

loop: # the arguments of `train` in loop.py
  coef: 1.0 # the weight of the teacher's signal
  top_k: 0 # 0 compares the two models on the sampled token alone
  direction: reverse # with top_k, also forward

data:
  train: # or a JSONL file, or {hub: NAME}
    _target_: .tasks.number_lookup
  eval: null # null holds out a part of data.train

agent:
  _target_: .agent.make_agent
  instructions: Answer briefly.

reward: # With algorithm=distill it is only reported, and may be null.
  _target_: gsm8k

rollout:
  prompts_per_step: 8
  group_size: 1
  max_prompt_tokens: 1024
  max_new_tokens: 12
  temperature: 1.0

train:
  steps: 20
  lr: 5.0e-5
  micro_batch_tokens: 1536

eval:
  limit: 100

checkpoint:
  every: 10
  keep_last: 1

seed: 0
