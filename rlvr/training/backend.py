"""The seam between a `Learner` and the library that shards its models and holds its optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlvr.models.deferred import DeferredWeights
from rlvr.training.config import TrainConfig
from rlvr.training.ranks import Ranks
from rlvr.training.scorer import Scorer
from rlvr.training.shard_reader import ShardReader


class Backend(ABC):
    """Holds one trained model and the frozen models beside it on this rank, as `train.backend` says.

    Each model goes through `reading` and then `place`; between the two it can be given adapters. `prepare`
    follows, once. With several ranks, every rank must call the same methods in the same order.
    """

    optimizer: Any
    """The trained model's optimizer, after `prepare`."""

    def __init__(self, train: TrainConfig, ranks: Ranks) -> None:
        self.train = train
        self.ranks = ranks
        self.hardware = ranks.hardware
        self.reader = ShardReader(ranks)

    def reading(self, model: Any, deferred: DeferredWeights) -> AbstractContextManager[None]:
        """Read this rank's part of a model. Inside the block, the model can run the start-up probes."""
        return self.reader.reading(model, deferred)

    @abstractmethod
    def place(self, scorer: Scorer) -> Scorer:
        """Move a model that has been read to the device, or shard it. Return the same model."""

    @abstractmethod
    def prepare(self, trained: Scorer, frozen: Sequence[Scorer]) -> None:
        """Make the optimizer, once all the models are placed."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch to the gradient, which is the sum over all data ranks and their micro-batches."""

    @abstractmethod
    def step(self, lr: float, loss: Tensor) -> float:
        """Clip the gradient, take an optimizer step and clear the gradient. See `Learner.step`."""

    @abstractmethod
    def zero_grad(self) -> None:
        """Drop the gradient that has been added up since the last step."""

    @abstractmethod
    def weight_size(self) -> float:
        """Return the root mean square of the trained weights, over all ranks."""

    def shape_of(self, tensor: Tensor) -> torch.Size:
        """Return the whole shape of a tensor of the trained model."""
        return tensor.shape

    @abstractmethod
    def gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the whole of a tensor of the trained model, in a type, on every rank.

        The result may be on any device, and may share the live tensor's memory.
        """

    @abstractmethod
    def offload(self) -> None:
        """Move all the state to host memory, and hand the GPU's memory back."""

    @abstractmethod
    def onload(self) -> None:
        """Bring the state back to the GPU, if it is offloaded."""

    def free_host_memory(self) -> None:  # noqa: B027 - not every back end has any to free
        """Give back host buffers that are not in use, before the whole model is gathered there."""

    @abstractmethod
    def stage_checkpoint(self, folder: Path) -> Callable[[], None]:
        """Start writing the present state. Return a function that waits for that, in any thread."""

    def take_checkpoint_wait(self) -> float:
        """Return the seconds that training has waited for checkpoints since the last call."""
        return 0.0

    @abstractmethod
    def restore(self, folder: Path) -> None:
        """Load a checkpoint that any number of ranks wrote, under any layout."""
