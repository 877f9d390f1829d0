"""A run's needs for GPU memory: in the update, in a rollout, and in each kind of server."""

from dataclasses import replace

from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import GIB, Need, by_role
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
GROUP_OVERHEAD = GIB // 2
"""NCCL's buffers for the process groups that one key of `train.parallel` adds."""
ACTIVATIONS_SURE = 0.9
"""The estimate of activations errs upwards. This share of it is beyond doubt."""
FUSED_ACTIVATIONS_SURE = 0.5
"""The same where a GPU may run fused kernels, which need less than fake tensors show."""
UPDATE_FIXES = (
    "train.gradient_checkpointing",
    "train.micro_batch_tokens",
    "train.parallel",
    "models.teacher.replicas",
    "train.cpu_offload",
)
ROLLOUT_FIXES = (
    "judge.replicas",
    "train.cpu_offload",
)
MOVE_REWARD_MODEL = "A reward model can have `device: cpu` or a spare GPU, such as `device: cuda:3`."


def gpu_needs(workload: Workload, limits: Limits) -> list[Need]:
    """List one stage's needs for GPU memory."""
    needs = []
    training = workload.training
    if training:
        needs.append(_update(workload, training, limits))
    if workload.samples or workload.judge or workload.reward_models:
        needs.append(_rollout(workload, limits))
    return needs + _colocated(workload, limits) + _replicas(workload, limits) + _spare_gpus(workload, limits)


def trainer_parts(workload: Workload, training: Training) -> tuple[dict[str, int], int]:
    """Return the parts of one rank's peak, and how much of it is doubtful."""
    longest = workload.trained_tokens
    answers = 2 if workload.config.algorithm.form in ("pairs", "costs") else 1  # A pair shares a micro-batch.
    tokens = max(workload.config.train.micro_batch_tokens, answers * longest)
    parts = by_role(training.peak(tokens))

    # Out of memory, the update shrinks its micro-batches by itself, down to one sequence.
    shrunk = replace(training, expert_imbalance=1.0).peak(workload.sure_tokens)["activations"]
    shape = training.shapes["policy"]
    is_hybrid = any(layer.recurrent_width for layer in shape.layers)
    may_be_fused = training.train.compile or is_hybrid or shape.experts
    sure_share = FUSED_ACTIVATIONS_SURE if may_be_fused else ACTIVATIONS_SURE
    sure = int(shrunk * sure_share)

    tower = training.vision_tower(
        tokens
    )  # How many of the tokens are images is not known, so all is doubtful.
    if tower:
        parts["vision tower"] = tower
    return parts, parts["activations"] - sure + tower


def _rank_overhead(workload: Workload) -> int:
    """Return what a rank takes besides its tensors. It keeps that while it is offloaded."""
    if not workload.training:
        return GPU_OVERHEAD
    sizes = workload.config.train.parallel.model_dump().values()
    return GPU_OVERHEAD + GROUP_OVERHEAD * sum(size > 1 for size in sizes)


def _update(workload: Workload, training: Training, limits: Limits) -> Need:
    """Return the need of the first GPU in the update. It is the one that the driver's own models use."""
    parts, doubtful = trainer_parts(workload, training)
    weights, caches = embedded_engines(workload)
    parts |= weights

    if workload.config.rollout.max_staleness:  # Sampling and grading then go on during the update.
        parts["embedded cache"] = caches
        doubtful += caches
        parts["reward model"] = _reward_models(workload)
        doubtful += parts["reward model"] - _reward_models(workload, weights_only=True)

    parts["sleeping servers"] = SLEEPING_SERVER * len(colocated_servers(workload))
    parts["CUDA"] = _rank_overhead(workload)
    doubtful += (parts["sleeping servers"] + parts["CUDA"]) // 2

    advice = MOVE_REWARD_MODEL if parts.get("reward model") else ""
    return Need("GPU memory", "in the update", parts, doubtful, limits.gpu, LIMIT_NAME, UPDATE_FIXES, advice)


def _rollout(workload: Workload, limits: Limits) -> Need:
    """Return the need of the first GPU in a rollout.

    A server fills the rest of its share with cache, which is not counted.
    """
    parts = {}
    training = workload.training
    # With colocated servers, the trainer is offloaded for the rollout.
    if training and not workload.colocated:
        parts |= by_role(training.resting())

    weights, caches = embedded_engines(workload)
    parts |= weights
    parts["embedded cache"] = caches
    doubtful = caches

    # The launch's own shares leave each other room. One that the user has set may not.
    servers = colocated_servers(workload)
    shares = _shares(workload, limits)
    is_shared = len(servers) > 1 or _reward_models(workload)
    may_collide = is_shared and any(each.own_share for each in servers.values())
    for name, server in servers.items():
        needed = sum(server.gpu_parts().values())
        taken = needed
        if may_collide and limits.gpu:
            taken = max(needed, int(shares[name] * limits.gpu))
        parts[name] = taken
        doubtful += taken - needed + server.doubtful

    parts["reward model"] = _reward_models(workload)
    doubtful += parts["reward model"] - _reward_models(workload, weights_only=True)
    parts["CUDA"] = _rank_overhead(workload)
    doubtful += parts["CUDA"] // 2

    policy = workload.config.rollout.server
    fixes = (policy.tensor_parallel_key, workload.config.judge.server.tensor_parallel_key, *ROLLOUT_FIXES)
    if may_collide:
        fixes = (f"{policy.key}.args.{policy.share_flag}", *fixes)
    advice = MOVE_REWARD_MODEL if parts["reward model"] else ""
    return Need("GPU memory", "in a rollout", parts, doubtful, limits.gpu, LIMIT_NAME, fixes, advice)


def _shares(workload: Workload, limits: Limits) -> dict[str, float]:
    """Return each colocated server's share of a GPU: what its flags set, or else what the launch gives it."""
    servers = colocated_servers(workload)
    judge_share = workload.config.judge.gpu_share if "judge" in servers else 0.0
    reward_share = _reward_models(workload) / limits.gpu if limits.gpu else 0.0
    given = {"server": max(0.0, GPU_SHARE - judge_share - reward_share), "judge": judge_share}
    return {name: each.own_share or given[name] for name, each in servers.items()}


def _colocated(workload: Workload, limits: Limits) -> list[Need]:
    """List the need of each colocated server, whose limit is its share of a GPU."""
    servers = colocated_servers(workload)
    shares = _shares(workload, limits)
    needs = []
    if "server" in servers:
        fixes = (servers["server"].config.tensor_parallel_key, "judge.gpu_share", "judge.replicas")
        need = _server(servers["server"], "for a colocated server", shares["server"], limits.gpu, fixes)
        if _reward_models(workload):
            need = replace(need, advice=MOVE_REWARD_MODEL)
        needs.append(need)
    if "judge" in servers:
        fixes = (servers["judge"].config.tensor_parallel_key, "judge.gpu_share", "judge.replicas")
        needs.append(_server(servers["judge"], "for the judge", shares["judge"], limits.gpu, fixes))
    return needs


def _replicas(workload: Workload, limits: Limits) -> list[Need]:
    """List the need of each kind of replica, whose limit is a whole GPU of the type that it asks for."""
    needs = []
    for place, server, replica in replica_servers(workload):
        fixes = (f"{server.config.section}.replica.args.tensor_parallel_size",)
        share = server.own_share or 1.0
        needs.append(_server(server, place, share, limits.gpu_of(replica), fixes))
    return needs


def _server(server: Server, place: str, share: float, gpu: int | None, fixes: tuple[str, ...]) -> Need:
    """Return the need of a server that may take `share` of a GPU with `gpu` bytes."""
    if server.config.args.get("kv_cache_memory_bytes"):
        share = 1.0  # Given its cache's size, vLLM ignores the share.
    limit = int(share * gpu) if gpu else None
    limit_name = LIMIT_NAME if share == 1 else f"{share:.0%} of a GPU"
    return Need("GPU memory", place, server.gpu_parts(), server.doubtful, limit, limit_name, fixes)


def _reward_models(workload: Workload, *, weights_only: bool = False) -> int:
    """Return the most that reward models take of any one of the trainer's GPUs."""
    sizes = []
    for gpu in range(workload.config.compute.ranks_per_node):
        models = [model for model in workload.reward_models if model.gpu == gpu]
        footprints = [model.footprint(workload.served_tokens) for model in models]
        sizes.append(sum(each.weights if weights_only else each.total for each in footprints))
    return max(sizes)


def _spare_gpus(workload: Workload, limits: Limits) -> list[Need]:
    """List the needs of the reward models that have a GPU of their own."""
    needs = []
    for model in workload.reward_models:
        if model.gpu is not None and model.gpu >= workload.config.compute.ranks_per_node:
            size = model.footprint(workload.served_tokens)
            parts = {"weights": size.weights, "activations": size.activations, "CUDA": GPU_OVERHEAD}
            place = f"for {model.key} on cuda:{model.gpu}"
            needs.append(Need("GPU memory", place, parts, size.activations, limits.gpu, LIMIT_NAME))
    return needs
