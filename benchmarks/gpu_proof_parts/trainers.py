"""Our trainer on the proof's model, for the parts that need no engine."""

import torch

from benchmarks.gpu_proof_parts.bench import Bench
from benchmarks.gpu_proof_parts.models import choose_hardware, random_model
from benchmarks.gpu_proof_parts.workload import Row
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


def state_of(learner: Learner) -> list[torch.Tensor]:
    """List the weights and the optimizer's state."""
    moments = [tensor for state in learner.optimizer.state.values() for tensor in state.values()]
    return [*learner.weights.values(), *moments]
