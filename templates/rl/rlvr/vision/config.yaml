# As it stands, this trains on a laptop CPU in a few minutes. `--help` lists every key.
defaults:
  - algorithm: grpo
  - compute: local
  - requeue: "off"
  - _self_
  - experiment: null

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 128 pixels, which makes 4 tokens. Its own 17 tiles of 512 would be too slow for a CPU.
  processor_args:
    do_image_splitting: false
    size: {longest_edge: 128}
    max_image_size: {longest_edge: 128}
    image_seq_len: 4

data:
  train: # or a JSONL file with a column of images, or {hub: NAME}
    _target_: .tasks.colored_shapes
  holdout: 0.2

agent:
  _target_: .agent.make_agent

reward:
  _target_: .reward.right_color

rollout:
  prompts_per_step: 6
  group_size: 16
  max_prompt_tokens: 2048
  max_new_tokens: 6
  temperature: 1.0

train:
  steps: 12
  lr: 2.0e-5
  freeze_vision: true
  micro_batch_tokens: 1536

eval:
  limit: 100

checkpoint:
  every: 6
  keep_last: 1

seed: 0
