"""Inference engines: token ids in, sampled token ids and their log-probabilities out.

`base` has the interface, and there are two engines behind it.

| engine | start with | then |
|---|---|---|
| transformers, inside the driver | `embedded` | `sampling`, `decoders`, `shared_decoder`, `prefix_cache` |
| a pool of servers | `pool` | `pool_server`, `watchdog`, `servers`, `server_job`, `client` |

What is particular to a kind of server is in four modules.

| | flags | command | routes | inside its workers |
|---|---|---|---|---|
| vLLM | `vllm` | `vllm_server` | `vllm_client` | `vllm_worker` |
"""
