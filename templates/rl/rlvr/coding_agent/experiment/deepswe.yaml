# @package _global_
# DeepSWE (Luo et al., 2025): GRPO++ on R2E-Gym. README.md says how to get the images and serve the verifier.
defaults:
  - override /algorithm: rloo

model:
  name: Qwen/Qwen3-32B

data:
  train:
    hub: R2E-Gym/R2E-Gym-Subset
  eval:
    hub: princeton-nlp/SWE-bench_Verified
    split: test

agent:
  style: tools
  instructions: null
  test_edits: false
  progress_reward: 0.0 # only 1 or 0, at the end
  max_characters: 10000
  images: images

sandbox:
  memory_mb: 16384
  processes: 256
  workspace_mb: 2048

algorithm:
  clip_high: 0.28
  aggregation: constant
  mask_truncated: true # compact filtering

rollout:
  prompts_per_step: 8
  group_size: 8
  max_turns: 50
  max_prompt_tokens: 36864 # 4096 for the task, and 32768 for all that follows
  max_new_tokens: 4096
  max_episode_tokens: 32768
  max_episode_seconds: 5400
  vllm:
    args: # One GPU cannot hold the weights and a sequence's cache, so a server spans its node.
      tensor_parallel_size: ${oc.select:compute.gpus_per_node,1}

train:
  steps: 200
  lr: 1.0e-6
  micro_batch_tokens: 40960
  gradient_checkpointing: true
  parallel:
    context: ${gpu_group:4} # four GPUs share each episode, or fewer on a smaller node

eval:
  limit: 0 # 8,000 episodes would outlast a job; `rlvr eval` plays them, and resumes
  temperature: 1.0
  samples: 16
  best_by:
    _target_: hybrid
    verifier:
      _target_: .selection.verifier
      url: ${oc.env:VERIFIER_URL,http://localhost:8000/v1}
      model: verifier
    tests:
      - _target_: .selection.shown_tests

checkpoint:
  keep_last: 2
