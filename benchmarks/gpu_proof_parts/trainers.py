"""Our trainer on the proof's model, for the parts that need no engine."""

import gc

import torch

from benchmarks.gpu_proof_parts.bench import Bench
from benchmarks.gpu_proof_parts.models import choose_hardware, random_model
from benchmarks.gpu_proof_parts.workload import ADVANTAGES, random_rows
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


def make_samples(bench: Bench, length: int) -> list[Sample]:
    """Return one group whose prompt is a single token, so that nearly every token is trained."""
    samples = []
    for episode, row in enumerate(random_rows(bench, length)):
        reply = row[1:]
        advantages = [ADVANTAGES[episode]] * len(reply)
        samples.append(Sample(row[:1], reply, [0.0] * len(reply), advantages, group=0, episode=episode))
    return samples


def state_of(learner: Learner) -> list[torch.Tensor]:
    """List the weights and the optimizer's state."""
    moments = [tensor for state in learner.optimizer.state.values() for tensor in state.values()]
    return [*learner.weights.values(), *moments]


def release_memory() -> None:
    """Give the last trainer's memory back before the next is made."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
