# @package _global_
# LoongRL (Wang et al., 2025), the 7B run: a warm-up, then KeyChain, then only what is still hard.
defaults:
  - _clear
  - _self_

model:
  name: Qwen/Qwen2.5-7B-Instruct

data:
  train:
    mix:
      - _target_: keychain
        tokenizer: ${model.name}
        tokens: 16384
        source:
          - {hub: hotpotqa/hotpot_qa, config: distractor, limit: 2500}
          - {hub: dgslibisey/MuSiQue, limit: 2500}
          - {hub: framolfese/2WikiMultihopQA, limit: 2500}
      - _target_: multi_hop
        tokenizer: ${model.name}
        tokens: ${data.train.mix.0.tokens}
        source:
          - {hub: hotpotqa/hotpot_qa, config: distractor, skip: 2500, limit: 2500}
          - {hub: dgslibisey/MuSiQue, skip: 2500, limit: 2500}
          - {hub: framolfese/2WikiMultihopQA, skip: 2500, limit: 2500}
      - _target_: needles
        tokenizer: ${model.name}
        tokens: ${data.train.mix.0.tokens}
        source: ${data.train.mix.0.source}
        count: 512
        keys: 4
      - _target_: needles
        tokenizer: ${model.name}
        tokens: ${data.train.mix.0.tokens}
        source: ${data.train.mix.0.source}
        count: 512
        values: 4
      - {hub: agentica-org/DeepScaleR-Preview-Dataset, limit: 5000, data_source: math}
  eval:
    _target_: multi_hop
    tokenizer: ${model.name}
    tokens: ${data.train.mix.0.tokens}
    count: 600
    source:
      - {hub: hotpotqa/hotpot_qa, config: distractor, split: validation}
      - {hub: dgslibisey/MuSiQue, split: validation}
      - {hub: framolfese/2WikiMultihopQA, split: validation}

agent:
  instructions: Reason step by step inside <think> and </think>. Then put your final answer in \boxed{}.

reward:
  _target_: route
  routes:
    keychain: two_way_substring
    multi_hop: two_way_substring
    needles: needles
    math: math

algorithm:
  kl_coef: 0.001

rollout:
  engine: auto # vLLM; or sglang, once it is installed as docs/engines.md says
  prompts_per_step: 512
  group_size: 8
  max_prompt_tokens: 16640 # with room for the instructions
  max_new_tokens: 4096
  temperature: 0.6

stages:
  - steps: 42 # without KeyChain
    data:
      train:
        mix:
          - ${data.train.mix.1}
          - ${data.train.mix.2}
          - ${data.train.mix.3}
          - ${data.train.mix.4}
  - steps: 168
  - steps: 118
    mine: {samples: 8, keep: [0, 0.9]} # all but what is solved 8 times out of 8

train:
  lr: 1.0e-6
  schedule: cosine
  micro_batch_tokens: 32768
  gradient_checkpointing: true
  parallel:
    context: ${gpu_group:2} # two GPUs share each micro-batch, if a node has an even number

eval:
  every: 14
  temperature: 0.6
  top_p: 0.95

checkpoint:
  every: 2
  keep_last: 2
