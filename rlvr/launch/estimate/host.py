"""A run's needs for host memory: on the driver's node, which holds the most, and in each replica's job."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from rlvr.launch.estimate.gpu import trainer_parts
from rlvr.launch.estimate.limits import Limits, asked_memory
from rlvr.launch.estimate.needs import GIB, Need, by_role
from rlvr.launch.estimate.servers import Server, colocated_servers, embedded_engines, replica_servers
from rlvr.launch.estimate.update import BF16, FP32, STATE_BYTES, Training
from rlvr.launch.estimate.workload import Workload

GPU_PROCESS_BYTES = 2 * GIB
"""A Python process that has loaded torch and CUDA's libraries. Half of it is sure."""
CPU_PROCESS_BYTES = GIB // 2
DRIVER_BYTES_PER_TOKEN = 43
RANK_BYTES_PER_TOKEN = 32
"""For each token of a step's episodes: how the peaks of `benchmarks.real_size` grow with the step."""
EXPERTS_IN_A_BYTE = 256


@dataclass
class _Tally:
    """A running sum of bytes, by the name of their part. `unsure` are those that a run may never need."""

    sure: Counter[str] = field(default_factory=Counter)
    unsure: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, size: int, *, sure: bool = True) -> None:
        """Add `size` bytes to a part."""
        if sure:
            self.sure[name] += size
        else:
            self.unsure[name] += size

    def add_processes(self, number: int, workload: Workload) -> None:
        """Count what processes take before they hold any model."""
        if workload.on_gpus:
            self.add("processes", number * GPU_PROCESS_BYTES // 2)
            self.add("processes", number * GPU_PROCESS_BYTES // 2, sure=False)
        else:
            self.add("processes", number * CPU_PROCESS_BYTES, sure=False)

    @property
    def parts(self) -> dict[str, int]:
        """The size of each part, sure or not."""
        return dict(self.sure + self.unsure)


def host_needs(workload: Workload, limits: Limits) -> list[Need]:
    """List one stage's needs for host memory."""
    compute = workload.config.compute
    head = _head_node(workload, limits)
    fixes = (workload.config.judge.server.tensor_parallel_key, "checkpoint.final_precision")
    if compute.scheduler == "local":
        for _, server, _ in replica_servers(workload):
            section = server.config.section
            replicas = attrgetter(section)(workload.config).replicas
            one = _replica(workload, server, limits.gpu)
            head.add(f"{section} replicas", replicas * sum(one.parts.values()))

        # A machine of one's own may have swap, so all of this is doubtful, and nothing is refused for it.
        total = sum(head.parts.values())
        return [Need("host memory", "on this machine", head.parts, total, limits.host, "installed", fixes)]

    place = "on the first node" if compute.nodes > 1 else "on the node"
    needs = [_job_need(place, head, limits.host, ("compute.memory_gb_per_gpu", *fixes))]
    for place, server, replica in replica_servers(workload):
        limit = asked_memory(replica.compute(compute, server.config))
        fix = f"{server.config.section}.replica.memory_gb_per_gpu"
        tally = _replica(workload, server, limits.gpu_of(replica))
        needs.append(_job_need(place, tally, limit, (fix,)))
    return needs


def staging_bytes(workload: Workload) -> int:
    """Return the further memory in which a node would stage a checkpoint, if it has that to spare."""
    training = workload.training
    if not training or not workload.on_gpus or workload.colocated or workload.config.train.cpu_offload:
        return 0  # The state is on the host already.
    trained = sum(model.trained for model in training.models.values())
    return STATE_BYTES * trained // workload.config.compute.nodes


def _job_need(place: str, tally: _Tally, limit: int | None, fixes: tuple[str, ...]) -> Need:
    """Return the need of a job's node, whose limit is what the job asks SLURM for."""
    return Need("host memory", place, tally.parts, tally.unsure.total(), limit, "asked for", fixes)


def _head_node(workload: Workload, limits: Limits) -> _Tally:
    """Add up the node that has the driver."""
    ranks = workload.config.compute.ranks_per_node
    tally = _Tally()
    processes = 1  # The driver.

    training = workload.training
    if training:
        if not workload.trains_in_the_driver:
            processes += ranks
        _add_state(tally, workload, training)
        _add_copies(tally, workload, training)
    elif workload.policy and workload.policy.is_checkpoint:
        weight_bytes = workload.dtype_bytes * workload.policy.shape.parameters()
        tally.add("reading the checkpoint", weight_bytes, sure=False)

    for name, server in colocated_servers(workload).items():
        servers = ranks // server.gpus
        processes += servers * server.processes
        # A sleeping server drops the weights that the next sync replaces, and moves others to the host.
        sleeps_on_host = training and (name == "judge" or workload.config.train.lora.rank)
        if sleeps_on_host or not workload.on_gpus:
            tally.add("judge" if name == "judge" else "servers", servers * server.weights)
        if name == "server":
            tally.add("routed experts", servers * _routes_in_server(workload, server, limits.gpu), sure=False)

    if not workload.on_gpus:
        weights, caches = embedded_engines(workload)
        for name, size in weights.items():
            tally.add(name, size)
        tally.add("embedded cache", caches, sure=False)

    _add_reward_models(tally, workload)
    tally.add("episodes", _episodes(workload), sure=False)
    tally.add("routed experts", _routes_in_driver(workload), sure=False)
    tally.add_processes(processes, workload)
    return tally


def _add_state(tally: _Tally, workload: Workload, training: Training) -> None:
    """Add the node's shards of the trainer's models. No rank ever loads more than its own."""
    compute = workload.config.compute
    # The buffers of an offload are kept for the whole run, and checkpoints are written from them.
    held = training.state() if workload.colocated or not workload.on_gpus else training.on_host()
    for name, size in by_role(held).items():
        tally.add(name, size // compute.nodes)
    if workload.config.train.cpu_offload or not workload.on_gpus:
        tally.add("gradients", training.gradients() // compute.nodes)

    if not workload.on_gpus:
        parts, _ = trainer_parts(workload, training)
        tally.add("activations", compute.ranks_per_node * parts["activations"], sure=False)
    elif workload.config.train.cpu_offload:
        # Weights and gradients are pinned, and torch rounds each pinned tensor up to a power of two.
        weights = sum(training.on_host().values()) // 3  # The other two thirds are Adam's moments.
        pinned = weights + training.gradients()
        tally.add("rounding of pinned memory", pinned // compute.nodes // 2, sure=False)


def _add_copies(tally: _Tally, workload: Workload, training: Training) -> None:
    """Add the whole copies of the policy: on their way to the engines, and to `final/`."""
    config = workload.config
    policy = training.models["policy"]
    published = workload.dtype_bytes * policy.trained
    if workload.samples and (workload.on_servers(config.rollout) or not workload.trains_in_the_driver):
        tally.add("weight sync", published, sure=workload.on_servers(config.rollout))
    if workload.sends_differences:
        tally.add("weight sync", published)  # The version before.
        tally.add("weight sync", published, sure=False)  # The largest difference, in pieces and joined.

    # Adapters are merged in fp32, whatever the type of final/.
    in_bf16 = config.checkpoint.final_precision == "bf16" and not policy.frozen
    # A single rank whose fp32 weights are on the host may write them from where they are.
    in_place = not training.sharded and (workload.colocated or not workload.on_gpus) and not policy.frozen
    final_bytes = BF16 if in_bf16 else FP32
    tally.add("writing final/", final_bytes * policy.parameters, sure=not in_place)


def _add_reward_models(tally: _Tally, workload: Workload) -> None:
    """Add the reward models that run on the CPU, or wait on the host during an update."""
    config = workload.config
    for model in workload.reward_models:
        size = model.footprint(workload.served_tokens)
        if model.gpu is None or not workload.on_gpus:
            tally.add("reward model", size.weights)
            tally.add("reward model", size.activations, sure=False)
        else:
            beside_trainer = workload.training is not None and model.gpu < config.compute.ranks_per_node
            is_offloaded = beside_trainer and not config.rollout.max_staleness
            # Any other passes through the host only once, as it is loaded.
            tally.add("reward model", size.weights, sure=is_offloaded)


def _episodes(workload: Workload) -> int:
    """Return the size of the episodes that the node holds at once, with every reply at its limit."""
    config = workload.config
    in_ranks = RANK_BYTES_PER_TOKEN * config.compute.ranks_per_node
    if config.supervised:
        return config.train.batch_size * workload.trained_tokens * (DRIVER_BYTES_PER_TOKEN + in_ranks)
    if config.eval.only:
        tokens = sum(workload.episode_tokens(config.eval.longest_reply))
        return config.eval.window * tokens * DRIVER_BYTES_PER_TOKEN

    tokens = workload.episodes_per_step * sum(workload.episode_tokens())
    in_driver = DRIVER_BYTES_PER_TOKEN * (1 + config.rollout.max_staleness)
    # Of dynamic sampling's rollouts, the ranks get only one's worth.
    return tokens * in_driver + tokens // config.algorithm.sampling_rounds * in_ranks


def _route_bytes(workload: Workload) -> int:
    """Return the size of router replay's record of one token: its experts in every layer, dense or not."""
    if not workload.config.replays_routers or not workload.policy:
        return 0
    shape = workload.policy.shape
    id_bytes = 1 if shape.experts <= EXPERTS_IN_A_BYTE else 2
    return id_bytes * len(shape.layers) * max(layer.active_experts for layer in shape.layers)


def _routes_in_driver(workload: Workload) -> int:
    """Return the size of the records of the steps that are in memory. A group's prompt is recorded once."""
    rollout = workload.config.rollout
    groups = workload.episodes_per_step // rollout.group_size
    prompt = 0 if workload.has_turns else rollout.max_prompt_tokens or 0
    tokens = workload.episodes_per_step * (sum(workload.episode_tokens()) - prompt) + groups * prompt
    return (1 + rollout.max_staleness) * max(0, tokens) * _route_bytes(workload)


def _routes_in_server(workload: Workload, server: Server, gpu: int | None) -> int:
    """Return the size of the records that vLLM keeps on the host, for all the tokens of its cache."""
    shape = server.model.shape
    cache_per_token = workload.dtype_bytes * sum(layer.cached for layer in shape.layers)
    if not gpu or not cache_per_token:
        return 0
    room = max(0, gpu * server.gpus - server.weights)
    return room // cache_per_token * _route_bytes(workload)


def _replica(workload: Workload, server: Server, gpu: int | None) -> _Tally:
    """Add up one replica's job: its server, on GPUs with `gpu` bytes, and the process that guards it."""
    tally = _Tally()
    if server.config.section == "rollout":
        tally.add("routed experts", _routes_in_server(workload, server, gpu), sure=False)
    if not workload.on_gpus:
        tally.add("weights", server.weights)
    if server.config.section == "rollout" and workload.sends_differences:
        # Differences are applied to a copy on the host, by vLLM only for the models where it can.
        tally.add("weights", server.weights, sure=False)
    tally.add_processes(1 + server.processes, workload)
    return tally
