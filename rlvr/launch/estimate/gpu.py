"""A run's needs for GPU memory: in the update, in a rollout, and in each kind of server."""

from dataclasses import replace

from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import Need, by_role
from rlvr.launch.estimate.servers import (
    GPU_SHARE,
    SLEEPING_SERVER,
    Server,
    colocated_servers,
    embedded_engines,
    replica_servers,
)
from rlvr.launch.estimate.update import GPU_OVERHEAD, Training
from rlvr.launch.estimate.workload import Workload

LIMIT_NAME = "a GPU"
ACTIVATIONS_SURE = 0.9
"""The estimate of activations errs upwards. This share of it is beyond doubt."""
FUSED_ACTIVATIONS_SURE = 0.5
"""The same where a GPU may run fused kernels, which need less than fake tensors show."""
UPDATE_CURES = ("train.gradient_checkpointing", "train.micro_batch_tokens", "train.cpu_offload")
MOVE_REWARD_MODEL = "A reward model can have `device: cpu` or a spare GPU, such as `device: cuda:3`."


def gpu_needs(load: Workload, limits: Limits) -> list[Need]:
    """List the needs of one stage."""
    needs = []
    if training := load.training:
        needs.append(_update(load, training, limits))
    if load.samples or load.judge or load.reward_models:
        needs.append(_rollout(load, limits))
    return needs + _colocated(load, limits) + _replicas(load, limits) + _spare_gpus(load, limits)


def trainer_parts(load: Workload, training: Training) -> tuple[dict[str, int], int]:
    """Return the parts of one rank's peak, and how much of it is doubtful."""
    longest = load.trained_tokens
    answers = 2 if load.config.algorithm.form in ("pairs", "costs") else 1  # A pair shares a micro-batch.
    tokens = max(load.config.train.micro_batch_tokens, answers * longest)
    parts = by_role(training.peak(tokens, longest or tokens))
    # Out of memory, the update shrinks its micro-batches by itself, down to one sequence.
    shrunk = training.peak(load.sure_tokens, load.sure_tokens)["activations"]
    shape = training.shapes["policy"]
    fused = training.train.compile or not shape.trains_as_tree or any(layer.experts for layer in shape.layers)
    sure = int(shrunk * (FUSED_ACTIVATIONS_SURE if fused else ACTIVATIONS_SURE))
    return parts, parts["activations"] - sure


def _update(load: Workload, training: Training, limits: Limits) -> Need:
    """Size the first GPU in the update. It is the one that the driver's own models use."""
    parts, doubtful = trainer_parts(load, training)
    weights, caches = embedded_engines(load)
    parts |= weights
    if load.config.rollout.max_staleness:  # Sampling and grading then go on during the update.
        parts["embedded cache"] = caches
        doubtful += caches
        parts["reward model"] = _reward_models(load)
        doubtful += parts["reward model"] - _reward_models(load, weights_only=True)
    parts["sleeping servers"] = SLEEPING_SERVER * (load.colocated_policy + load.colocated_judge)
    parts["CUDA"] = GPU_OVERHEAD
    doubtful += (parts["sleeping servers"] + GPU_OVERHEAD) // 2
    advice = MOVE_REWARD_MODEL if parts.get("reward model") else ""
    return Need("GPU memory", "in the update", parts, doubtful, limits.gpu, LIMIT_NAME, UPDATE_CURES, advice)


def _rollout(load: Workload, limits: Limits) -> Need:
    """Size the first GPU in a rollout. vLLM fills the rest of its share with cache, which is not counted."""
    parts = {}
    training = load.training
    if training and not load.colocated:
        parts |= by_role(training.resting())
    weights, caches = embedded_engines(load)
    parts |= weights | {"embedded cache": caches}
    doubtful = caches
    servers = colocated_servers(load)
    shares = _shares(load, limits)
    # The launch's own shares leave each other room. One that the user has set may not.
    is_shared = len(servers) > 1 or _reward_models(load)
    may_collide = is_shared and any(each.number_flag("gpu_memory_utilization") for each in servers.values())
    for name, server in servers.items():
        needed = sum(server.gpu_parts().values())
        parts[name] = max(needed, int(shares[name] * limits.gpu)) if may_collide and limits.gpu else needed
        doubtful += parts[name] - needed + server.doubtful
    parts["reward model"] = _reward_models(load)
    parts["CUDA"] = GPU_OVERHEAD
    doubtful += GPU_OVERHEAD // 2 + parts["reward model"] - _reward_models(load, weights_only=True)
    cures = (
        *(["rollout.vllm.args.gpu_memory_utilization"] if may_collide else []),
        "rollout.vllm.args.tensor_parallel_size",
        "judge.vllm.args.tensor_parallel_size",
        "judge.replicas",
        "train.cpu_offload",
    )
    advice = MOVE_REWARD_MODEL if parts["reward model"] else ""
    return Need("GPU memory", "in a rollout", parts, doubtful, limits.gpu, LIMIT_NAME, cures, advice)


def _shares(load: Workload, limits: Limits) -> dict[str, float]:
    """Return each colocated server's share of a GPU: what its flags set, or else what the launch gives it."""
    servers = colocated_servers(load)
    judge_share = load.config.judge.gpu_share if "judge" in servers else 0.0
    reward_share = _reward_models(load) / limits.gpu if limits.gpu else 0.0
    given = {"server": max(0.0, GPU_SHARE - judge_share - reward_share), "judge": judge_share}
    return {name: each.number_flag("gpu_memory_utilization") or given[name] for name, each in servers.items()}


def _colocated(load: Workload, limits: Limits) -> list[Need]:
    """Hold each colocated server against its share of a GPU."""
    servers = colocated_servers(load)
    shares = _shares(load, limits)
    needs = []
    if "server" in servers:
        cures = ("rollout.vllm.args.tensor_parallel_size", "judge.gpu_share", "judge.replicas")
        need = _server(servers["server"], "for a colocated server", shares["server"], limits.gpu, cures)
        needs.append(replace(need, advice=MOVE_REWARD_MODEL) if _reward_models(load) else need)
    if "judge" in servers:
        cures = ("judge.vllm.args.tensor_parallel_size", "judge.gpu_share", "judge.replicas")
        needs.append(_server(servers["judge"], "for the judge", shares["judge"], limits.gpu, cures))
    return needs


def _replicas(load: Workload, limits: Limits) -> list[Need]:
    """Hold each kind of replica against a whole GPU of the type that it asks for."""
    needs = []
    for place, server, replica in replica_servers(load):
        cures = (f"{server.config.section}.replica.args.tensor_parallel_size",)
        share = server.number_flag("gpu_memory_utilization") or 1.0
        needs.append(_server(server, place, share, limits.gpu_of(replica), cures))
    return needs


def _server(server: Server, place: str, share: float, gpu: int | None, cures: tuple[str, ...]) -> Need:
    """Hold a server against `share` of a GPU."""
    if server.config.args.get("kv_cache_memory_bytes"):
        share = 1.0  # Given its cache's size, vLLM ignores the share.
    limit = int(share * gpu) if gpu else None
    limit_name = LIMIT_NAME if share == 1 else f"{share:.0%} of a GPU"
    return Need("GPU memory", place, server.gpu_parts(), server.doubtful, limit, limit_name, cures)


def _reward_models(load: Workload, *, weights_only: bool = False) -> int:
    """Return the most that reward models take of any one of the trainer's GPUs."""
    sizes = []
    for gpu in range(load.config.compute.ranks_per_node):
        here = [model.footprint(load.served_tokens) for model in load.reward_models if model.gpu == gpu]
        sizes.append(sum(each.weights if weights_only else each.total for each in here))
    return max(sizes)


def _spare_gpus(load: Workload, limits: Limits) -> list[Need]:
    """Size the reward models that have a GPU of their own."""
    needs = []
    for model in load.reward_models:
        if model.gpu is not None and model.gpu >= load.config.compute.ranks_per_node:
            size = model.footprint(load.served_tokens)
            parts = {"weights": size.weights, "activations": size.activations, "CUDA": GPU_OVERHEAD}
            place = f"for {model.key} on cuda:{model.gpu}"
            needs.append(Need("GPU memory", place, parts, size.activations, limits.gpu, LIMIT_NAME))
    return needs
