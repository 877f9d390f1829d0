# @package _global_
# Qwen3-32B teaches Qwen3-8B competition maths. The teacher has two jobs of two GPUs each.

model:
  name: Qwen/Qwen3-8B

models:
  teacher:
    name: Qwen/Qwen3-32B
    replicas: 2
    replica:
      args:
        tensor_parallel_size: 2
        gpu_memory_utilization: 0.8 # Scoring makes logits for whole prompts, which vLLM leaves no room for.

data:
  train: {hub: agentica-org/DeepScaleR-Preview-Dataset}
  eval: {hub: HuggingFaceH4/aime_2024, split: train}

agent:
  instructions: Reason step by step, and put your final answer in \boxed{}.

reward:
  _target_: math

rollout:
  prompts_per_step: 128
  group_size: 4
  max_prompt_tokens: 1024
  max_new_tokens: 8192

train:
  steps: 200
  lr: 1.0e-6
  micro_batch_tokens: 16384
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
