"""The one interface of all engines. They see only token ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlvr.tokens import ListsInArrays, TokenArray, as_field, kept_array, kept_in_arrays
from rlvr.types import derive_seed


class Route:
    """Requests with the same route go to the same server, whose cache holds the start that they share."""


@kept_in_arrays("prompt_ids")
@dataclass(frozen=True)
class Request(ListsInArrays):
    """One sequence to sample at `temperature`; 0 is greedy. Training never cuts the distribution."""

    prompt_ids: list[int]
    max_tokens: int
    temperature: float
    seed: int
    stop_ids: frozenset[int]
    route: Route = field(default_factory=Route)
    top_p: float = 1.0
    allowed_ids: frozenset[int] = frozenset()
    """If there are any, no other token is sampled."""

    @property
    def prompt(self) -> TokenArray:
        """`prompt_ids` as they are kept, without the cost of a list."""
        return kept_array(self, "prompt_ids")

    def after(self, done: "Completion") -> "Request":
        """Return the request for the rest."""
        return replace(
            self,
            prompt_ids=as_field(self.prompt + done.ids),
            max_tokens=self.max_tokens - len(done.ids),
            seed=derive_seed(self.seed, len(done.ids)) if done.ids else self.seed,
        )


@dataclass(frozen=True)
class Completion:
    """The sampled ids, stop token included, each with its log-probability and its version of the weights."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]

    def __add__(self, more: "Completion") -> "Completion":
        return Completion(self.ids + more.ids, self.logprobs + more.logprobs, self.versions + more.versions)


NOTHING = Completion([], [], [])


class Engine(ABC):
    """Samples from the newest weights that it was given. `load` comes first, and `close` last."""

    colocated = False
    """Whether it needs the trainer's GPUs to itself, from each `load` to the next `sleep`."""

    async def generate(self, request: Request) -> Completion:
        """Sample one completion. If that is interrupted, go on from the tokens so far."""
        done = await self._sample(request)
        while len(done.ids) < request.max_tokens and request.stop_ids.isdisjoint(done.ids[-1:]):
            done += await self._sample(request.after(done))
        return done

    @abstractmethod
    async def _sample(self, request: Request) -> Completion:
        """Sample until the request ends or is interrupted, perhaps before its first token."""

    @abstractmethod
    async def load(self, weights: Path, version: int) -> None:
        """Interrupt all requests, and switch to a published model or adapter with an empty cache."""

    @abstractmethod
    async def close(self) -> None:
        """Stop all work and free what the engine holds."""

    async def sleep(self) -> None:  # noqa: B027 - an engine on other GPUs has nothing to do
        """Free memory for an update. An engine that takes turns gives its GPUs up until the next `load`."""

    def weights_in_use(self) -> set[Path]:
        """Return the folders from earlier calls of `load` that may still be read."""
        return set()

    def replicas(self) -> dict[str, int]:
        """Return the servers that are up on GPUs of their own, each with how many."""
        return {}

    def expect(self, *, first: bool = True) -> Callable[[], None]:
        """Announce an episode's next request. Call the result just before making it, or if none will come."""
        return lambda: None
