"""A run's memory and disk, by arithmetic on the model's config. No figure here is a measurement."""

from rlvr.config import Config
from rlvr.training.fetch import ModelFiles
from rlvr.training.shape import UnknownShapeError, count_parameters

GIB = 2**30
PROCESS_BYTES = 2 * GIB
"""A Python process with torch loaded, on the host; and on a GPU, its context and the head's chunks."""


def estimate(config: Config, files: ModelFiles) -> str:
    """Describe what a run needs on GPUs."""
    model, train, compute = files.text_config, config.train, config.compute
    try:
        size = count_parameters(model)
    except UnknownShapeError as error:
        return f"No estimate: the model's config.json has no {error}."
    width, layers = model["hidden_size"], model["num_hidden_layers"]
    inner = model.get("intermediate_size") or model["moe_intermediate_size"] * model.get(
        "num_experts_per_tok", 1
    )
    number = 4 if config.precision == "fp32" else 2
    trained = layers * train.lora.rank * (11 * width + 3 * inner) or size
    models = 1 + len(config.algorithm.other_roles)  # The others are taken to be of the policy's size.
    frozen = number * size * (models if train.lora.rank else config.algorithm.needs_reference)
    state, gradients = 12 * trained * models + frozen, 4 * trained  # fp32 weights and Adam's two moments

    longest = (config.rollout.max_prompt_tokens or 0) + config.rollout.max_new_tokens
    longest = (train.max_tokens or 0) if config.supervised else longest
    layer = number * (14 * width + 4 * inner)
    per_token = layers * 4 * width + layer if train.gradient_checkpointing else layers * layer
    activations = max(train.micro_batch_tokens, longest) * per_token
    casts = number * trained if compute.ranks == 1 and not train.cpu_offload and number == 2 else 0
    resident = 0 if train.cpu_offload else (state + gradients) / compute.ranks
    update = resident + casts + activations + PROCESS_BYTES
    serving = number * size / config.rollout.vllm.tensor_parallel

    loading = compute.ranks_per_node * (number if train.lora.rank else 4) * size
    parked = (state + gradients * train.cpu_offload) / compute.nodes + 4 * size
    parked += compute.ranks_per_node * serving * bool(train.lora.rank)
    host = max(loading, parked) + (3 * compute.ranks_per_node + 1) * PROCESS_BYTES
    kept = config.checkpoint.keep_last + config.checkpoint.keep_best + 1
    disk = kept * 12 * trained * models + (2 + config.rollout.replicas) * number * trained + 4 * size
    asked = f" ({compute.memory_gb_per_gpu * compute.ranks_per_node} asked for)" * (
        compute.scheduler == "slurm"
    )
    return (
        f"Estimate for {size / 1e9:.2f} billion parameters on {compute.ranks} GPU(s):\n"
        f"  GPU memory   {update / GIB:.1f} GiB each in the update; "
        f"in a rollout {serving / GIB:.1f} GiB of weights, and the rest for vLLM's cache\n"
        f"  host memory  {host / GIB:.1f} GiB on each node{asked}\n"
        f"  disk         {disk / GIB:.1f} GiB for {kept} checkpoints at once, weights and final/"
    )


def estimate_judge(config: Config, files: ModelFiles) -> str:
    """Describe what a judge adds, as one more line."""
    try:
        size = count_parameters(files.text_config) * (4 if config.precision == "fp32" else 2) / GIB
    except UnknownShapeError:
        return ""
    if config.judge.replicas:
        return f"\n  judge        {size:.1f} GiB of weights in each of its jobs"
    return (
        f"\n  judge        {size / config.judge.vllm.tensor_parallel:.1f} GiB of weights within "
        f"{config.judge.gpu_share:.0%} of each GPU in a rollout, and on the host in the update"
    )
