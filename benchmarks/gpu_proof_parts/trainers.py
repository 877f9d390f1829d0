"""Our trainer on the proof's model, for the parts that need no engine."""

from dataclasses import dataclass, field
from statistics import median

import torch

from benchmarks.gpu_proof_parts.bench import Bench
from benchmarks.gpu_proof_parts.models import choose_hardware, random_model
from benchmarks.gpu_proof_parts.workload import LR, TIMED_STEPS, Row, needs_checkpointing, seconds_of
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample

ALGORITHM = AlgorithmConfig(mismatch="none")  # No sampler drew these tokens.


def make_updater(bench: Bench, train: TrainConfig, precision: str | None = None) -> Updater:
    """Load the model for training."""
    spec = TrainerSpec(random_model(bench), train, ALGORITHM)
    return Updater(Learner(spec, choose_hardware(bench, precision)))


def make_samples(rows: list[Row]) -> list[Sample]:
    """Turn a step's rows into what our trainer takes."""
    samples = []
    for episode, row in enumerate(rows):
        logprobs = [0.0] * len(row.reply)
        advantages = [row.advantage] * len(row.reply)
        samples.append(Sample(row.prompt, row.reply, logprobs, advantages, row.group, episode))
    return samples


@dataclass
class TimedUpdates:
    """Updates on the same samples, with the seconds and the metrics of each."""

    updater: Updater
    samples: list[Sample]
    seconds: list[float] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)

    def step(self) -> None:
        """Take one more update."""
        self.metrics.append(self.updater.update(self.samples, len(self.metrics) + 1))

    @property
    def median_seconds(self) -> float:
        """The time of an update after the first, which compiles the kernels."""
        return median(self.seconds[1:])


def time_updates(bench: Bench, rows: list[Row], *, compile: bool) -> TimedUpdates:
    """Load the model, take one update that compiles the kernels, and then time some."""
    train = TrainConfig(
        lr=LR,
        micro_batch_tokens=bench.size.length,
        gradient_checkpointing=needs_checkpointing(bench),
        compile=compile,
    )
    updates = TimedUpdates(make_updater(bench, train), make_samples(rows))
    updates.seconds = [seconds_of(updates.step) for _ in range(1 + TIMED_STEPS)]
    return updates


def state_of(learner: Learner) -> list[torch.Tensor]:
    """List the weights and the optimizer's state."""
    moments = [tensor for state in learner.optimizer.state.values() for tensor in state.values()]
    return [*learner.weights.values(), *moments]
