"""Inference engines: token ids in, sampled token ids and their log-probabilities out.

`base` has the interface, and there are two engines behind it.

| engine | start with | then |
|---|---|---|
| transformers, inside the driver | `embedded` | `sampling`, `decoders`, `shared_decoder`, `prefix_cache` |
| a pool of servers | `pool` | `pool_server`, `watchdog`, `servers`, `server_job`, `client`, `receiving` |

What is particular to a kind of server is in these modules.

| | vLLM | SGLang |
|---|---|---|
| flags | `vllm` | `sglang`, `sglang_config` |
| command | `vllm_server` | `sglang_server` |
| routes | `vllm_client` | `sglang_client` |
| inside the server | `vllm_worker` | `sglang_main`, `sglang_front`, `host_copy`, `sglang_worker` |
"""
