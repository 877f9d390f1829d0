"""Inference engines: token ids in, sampled token ids and their log-probabilities out.

`base` has the interface, and there are two engines behind it.

| engine | start with | then |
|---|---|---|
| transformers, inside the driver | `embedded` | `sampling`, `decoders`, `shared_decoder`, `prefix_cache` |
| a pool of vLLM servers | `pool` | `pool_server`, `watchdog`, `vllm_client`, `vllm_server`, `vllm_worker` |
"""
