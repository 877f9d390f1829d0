# @package _global_
# Grade-school maths (Cobbe et al., 2021), sized for one GPU of 48 GB, with 60 GB of host memory.

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train:
    hub: openai/gsm8k
    config: main
    eval_split: test

agent:
  instructions: Solve the problem step by step. End your reply with the final answer in \boxed{}.

reward: # reward=judge asks the judge every time, and reward=gsm8k never
  _target_: cascade
  verifier: gsm8k

judge:
  model: Qwen/Qwen3-8B # on the trainer's GPU, asleep during updates
  max_prompt_tokens: 2048

rollout:
  prompts_per_step: 64
  group_size: 8
  max_prompt_tokens: 512
  max_new_tokens: 768

train:
  steps: 230 # about two epochs
  lr: 1.0e-6
  warmup_steps: 10
  mini_batches: 2
  micro_batch_tokens: 8192
  gradient_checkpointing: true

eval:
  every: 20
  limit: null

checkpoint:
  every: 20
  keep_last: 2
