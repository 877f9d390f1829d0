"""What a run's directory grows to. Downloads and logs are not counted."""

import math

from rlvr.config.schema import Config
from rlvr.launch.estimate.limits import Limits
from rlvr.launch.estimate.needs import Need, by_role
from rlvr.launch.estimate.update import BF16, FP32, STATE_BYTES, Training
from rlvr.launch.estimate.workload import Workload

BYTES_PER_SAMPLED_TOKEN = 14
BYTES_PER_OTHER_TOKEN = 6
"""In `episodes/`, compressed."""
LIVE_COPIES_WITH_REPLICAS = 3
"""A full version, about as much again in differences, and the next full version."""
FIXES = ("tracking.store_rate", "checkpoint.final_precision", "checkpoint.keep_last", "checkpoint.keep_best")


def disk_need(workload: Workload, limits: Limits) -> Need:
    """Return the need for disk space, over all the stages of a run."""
    stages = list(workload.stages())
    trainings = [stage.training for stage, _ in stages if stage.training]

    parts = {}
    least = 0
    if trainings:
        parts, least = _trained_weights(workload, trainings)
    elif workload.policy and workload.policy.is_checkpoint:
        parts["published weights"] = workload.dtype_bytes * workload.policy.shape.parameters()

    if not workload.config.supervised:
        parts["episodes at their longest"] = sum(_training_episodes(stage, steps) for stage, steps in stages)
        last_stage, _ = stages[-1]
        parts["evaluations"] = _evaluations(last_stage)

    doubtful = sum(parts.values()) - least
    return Need("disk", "for the run", parts, doubtful, limits.disk, "free, quotas aside", FIXES)


def _trained_weights(workload: Workload, trainings: list[Training]) -> tuple[dict[str, int], int]:
    """Return the sizes of checkpoints, `final/` and published weights, and the least that they peak at."""
    config = workload.config
    policy = trainings[0].models["policy"]

    # A stage may add a critic, so the largest checkpoint of any stage counts.
    by_stage = [_checkpoint_sizes(training) for training in trainings]
    saved = max(by_stage, key=lambda sizes: sum(sizes.values()))
    fewest, most = _checkpoints_at_once(config)
    noun = "checkpoints" if most > 1 else "checkpoint"
    parts = {f"{name} in {most} {noun}": most * size for name, size in by_role(saved).items()}

    final_bytes = BF16 if config.checkpoint.final_precision == "bf16" else FP32
    parts["final/"] = final_bytes * policy.parameters
    if workload.samples:
        parts["published weights"] = _live_copies(workload) * workload.dtype_bytes * policy.trained

    checkpoint = sum(saved.values())
    while_saving = fewest * checkpoint
    at_the_end = min(fewest, config.keep_last) * checkpoint + parts["final/"]
    return parts, max(while_saving, at_the_end)


def _checkpoint_sizes(training: Training) -> dict[str, int]:
    """Return what each role adds to one checkpoint."""
    return {role: STATE_BYTES * model.trained for role, model in training.models.items()}


def bytes_per_evaluated_task(workload: Workload) -> int:
    """Return the most that one task of the main set adds in one evaluation."""
    config = workload.config.eval
    return config.samples * _episode_bytes(workload, config.max_new_tokens)


def _checkpoints_at_once(config: Config) -> tuple[int, int]:
    """Return the fewest and the most that will exist together. An old one goes once the new one is whole."""
    keys = config.checkpoint
    steps = config.train.steps
    periodic = math.ceil(steps / keys.every) if keys.every else 1
    fewest = min(periodic, config.keep_last + 1)

    evaluates = config.eval.limit != 0 or config.eval.sets
    best = keys.keep_best if evaluates else 0
    # A checkpoint is also written at the end of each stage, at a stop, and for a new best.
    most = min(steps, config.keep_last + best + 1)
    return fewest, most


def _live_copies(workload: Workload) -> int:
    """Return how many versions of the weights may be on the disk at once, on their way to the engines."""
    rollout = workload.config.rollout
    is_adapter = bool(workload.config.train.lora.rank)
    # The last version stays while the next is written, and each replica may still be loading an older one.
    whole = 2 + rollout.replicas

    if not workload.on_servers(rollout):
        in_memory = workload.trains_in_the_driver and not workload.colocated and not is_adapter
        return 0 if in_memory else whole
    if workload.sends_differences and workload.dtype_bytes < FP32:  # In fp32, too many values change.
        return LIVE_COPIES_WITH_REPLICAS
    return whole if rollout.replicas or workload.writes_full_versions else 0


def _episode_bytes(workload: Workload, max_new_tokens: int | None = None) -> int:
    """Return the size of one stored episode whose replies reach their limit."""
    sampled, other = workload.episode_tokens(max_new_tokens)
    return BYTES_PER_SAMPLED_TOKEN * sampled + BYTES_PER_OTHER_TOKEN * other


def _training_episodes(stage: Workload, steps: int) -> int:
    """Return the size of a stage's stored episodes."""
    return int(steps * stage.episodes_per_step * stage.config.tracking.store_rate * _episode_bytes(stage))


def _evaluations(workload: Workload) -> int:
    """Return the size of the evaluations of the sets that have a `limit`. Only the data knows the others'."""
    config = workload.config
    keys = config.eval
    once = (keys.limit or 0) * bytes_per_evaluated_task(workload)
    for eval_set in keys.sets.values():
        tasks = keys.limit if eval_set.limit is None else eval_set.limit
        samples = eval_set.samples or keys.samples
        episode = _episode_bytes(workload, eval_set.max_new_tokens or keys.max_new_tokens)
        once += (tasks or 0) * samples * episode
    if keys.only:
        return once

    between = (config.train.steps - 1) // keys.every if keys.every else 0
    return (2 + between) * once  # There is one before the first step, and one after the last.
