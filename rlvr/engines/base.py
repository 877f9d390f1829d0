"""The one interface of all engines. They see only token ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """One sequence to sample from the whole distribution at `temperature`; 0 is greedy."""

    prompt_ids: list[int]
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Completion:
    """The sampled ids, stop token included, and their log-probabilities at the request's temperature."""

    ids: list[int]
    logprobs: list[float]
    version: int


class Engine(ABC):
    """Samples from one version of the weights at a time. `load` comes first, and `close` last."""

    takes_turns = False
    """Whether it needs the trainer's GPUs to itself, from each `load` to the next `sleep`."""

    @abstractmethod
    async def load(self, weights: Path, version: int) -> None:
        """Switch to a published model or adapter, and forget all that the old weights computed."""

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Sample one completion."""

    @abstractmethod
    async def close(self) -> None:
        """Stop all work and free what the engine holds."""

    async def sleep(self) -> None:  # noqa: B027 - only an engine that takes turns has anything to do
        """Finish the requests in hand, and give the GPUs up until the next `load`."""

    def expect(self) -> Callable[[], None]:
        """Announce that a request may come. Call the result just before making it, or when none will come."""
        return lambda: None
