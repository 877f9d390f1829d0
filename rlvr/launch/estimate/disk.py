"""What a run's directory grows to. Downloads and logs are not counted."""

from rlvr.config.schema import Config
from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import Need, by_role
from rlvr.launch.estimate.update import FP32, STATE
from rlvr.launch.estimate.workload import Workload

BYTES_PER_SAMPLED_TOKEN = 14
BYTES_PER_OTHER_TOKEN = 6
"""In `episodes/`, compressed."""
LIVE_COPIES_WITH_REPLICAS = 3
"""A full version, about as much again in differences, and the next full version."""
CURES = ("tracking.store_rate", "checkpoint.final_precision", "checkpoint.keep_last", "checkpoint.keep_best")


def disk_need(load: Workload, limits: Limits) -> Need:
    """Size the whole run."""
    config = load.config
    stages = list(load.stages())
    parts = {}
    least = 0
    trainings = [training for stage, _ in stages if (training := stage.training)]
    if trainings:
        policy = trainings[0].models["policy"]
        # A stage may add a critic.
        saved = max(
            ({role: STATE * model.trained for role, model in each.models.items()} for each in trainings),
            key=lambda sizes: sum(sizes.values()),
        )
        checkpoint = sum(saved.values())
        fewest, most = _checkpoints_at_once(config)
        final = (2 if config.checkpoint.final_precision == "bf16" else FP32) * policy.parameters
        for name, size in by_role(saved).items():
            parts[f"{name} in {most} checkpoint{'s' if most > 1 else ''}"] = most * size
        parts["final/"] = final
        if load.samples:
            parts["published weights"] = _live_copies(load) * load.number_bytes * policy.trained
        kept_at_the_end = min(fewest, config.checkpoint.keep_last)
        least = max(fewest * checkpoint, kept_at_the_end * checkpoint + final)
    elif load.policy and load.policy.is_checkpoint:
        parts["published weights"] = load.number_bytes * load.policy.shape.parameters()
    if not config.supervised:
        parts["episodes at their longest"] = sum(_training_episodes(*stage) for stage in stages)
        parts["evaluations"] = _evaluations(stages[-1][0])
    doubtful = sum(parts.values()) - least
    return Need("disk", "for the run", parts, doubtful, limits.disk, "free, quotas aside", CURES)


def bytes_per_evaluated_task(load: Workload) -> int:
    """Return the most that one task of the main set adds in one evaluation."""
    config = load.config.eval
    return config.samples * _episode_bytes(load, config.max_new_tokens)


def _checkpoints_at_once(config: Config) -> tuple[int, int]:
    """Return the fewest and the most that will exist together. An old one goes once the new one is whole."""
    keys = config.checkpoint
    steps = config.train.steps
    periodic = -(-steps // keys.every) if keys.every else 1
    best = 0 if config.eval.limit == 0 and not config.eval.sets else keys.keep_best
    fewest = min(periodic, keys.keep_last + 1)
    # A checkpoint is also written at the end of each stage, at a stop, and for a new best.
    most = min(steps, keys.keep_last + best + 1)
    return fewest, most


def _live_copies(load: Workload) -> int:
    """Return how many versions of the weights may be on the disk at once, on their way to the engines."""
    rollout = load.config.rollout
    is_adapter = bool(load.config.train.lora.rank)
    # The last version stays while the next is written, and each replica may still be loading an older one.
    whole = 2 + rollout.replicas
    if not load.on_vllm(rollout):
        in_memory = load.trains_in_the_driver and not load.colocated and not is_adapter
        return 0 if in_memory else whole
    if load.sends_differences and load.number_bytes < FP32:  # In fp32, too many values change.
        return LIVE_COPIES_WITH_REPLICAS
    return whole if rollout.replicas or load.writes_full_versions else 0


def _episode_bytes(load: Workload, max_new_tokens: int | None = None) -> int:
    """Return the size of one stored episode whose replies reach their limit."""
    sampled, other = load.episode_tokens(max_new_tokens)
    return BYTES_PER_SAMPLED_TOKEN * sampled + BYTES_PER_OTHER_TOKEN * other


def _training_episodes(stage: Workload, steps: int) -> int:
    """Return the size of a stage's stored episodes."""
    return int(steps * stage.episodes_per_step * stage.config.tracking.store_rate * _episode_bytes(stage))


def _evaluations(load: Workload) -> int:
    """Return the size of the evaluations of the sets that have a `limit`. Only the data knows the others'."""
    config = load.config
    keys = config.eval
    once = (keys.limit or 0) * bytes_per_evaluated_task(load)
    for own in keys.sets.values():
        tasks = keys.limit if own.limit is None else own.limit
        episode = _episode_bytes(load, own.max_new_tokens or keys.max_new_tokens)
        once += (tasks or 0) * (own.samples or keys.samples) * episode
    if keys.only:
        return once
    between = (config.train.steps - 1) // keys.every if keys.every else 0
    return (2 + between) * once
