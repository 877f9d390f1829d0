# @package _global_
# A mixture of experts on competition maths, sized for one node of 8 H100s.

model:
  name: Qwen/Qwen3-30B-A3B

data:
  train: {hub: agentica-org/DeepScaleR-Preview-Dataset}
  eval: {hub: HuggingFaceH4/aime_2024, split: train}

agent:
  instructions: Reason step by step, and put your final answer in \boxed{}.

reward:
  _target_: math

algorithm:
  clip_high: 0.28

rollout:
  prompts_per_step: 64
  group_size: 8
  max_prompt_tokens: 1024
  max_new_tokens: 16384
  vllm:
    args:
      tensor_parallel_size: 4 # Each of the two servers then has most of its GPUs for the cache.

train:
  steps: 300
  lr: 1.0e-6
  mini_batches: 2
  router_replay: true # Otherwise rounding sends some tokens to other experts than those that sampled them.
  parallel:
    expert: 8 # A rank gathers 16 of a layer's 128 experts.
    context: 2 # The state leaves too little of a GPU for a whole episode's activations.
  micro_batch_tokens: 17408
  gradient_checkpointing: true

eval:
  every: 20
  limit: null
  samples: 16
  temperature: 0.6
  top_p: 0.95
  max_new_tokens: 32768

checkpoint:
  every: 10
  keep_last: 2
  keep_best: 0 # Each takes 341 GiB.
