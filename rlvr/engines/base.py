"""The interface of all engines.

An engine sees only token ids, never text. So nothing is tokenized twice, and the trainer gets exactly the
tokens that were sampled. Each of those comes with the version of the weights that sampled it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.images import PlacedImage
from rlvr.tokens import ListsInArrays, TokenArray, as_field, kept_array, kept_in_arrays
from rlvr.types import derive_seed


class Route:
    """A routing key, compared by identity.

    Requests with the same route go to the same server, whose prefix cache holds the prefix that they share.
    """


@kept_in_arrays("prompt_ids")
@dataclass(frozen=True)
class Request(ListsInArrays):
    """A request to sample one completion of a prompt."""

    prompt_ids: list[int]
    max_tokens: int
    """The most tokens to sample. The prompt does not count."""
    temperature: float
    """0 is greedy."""
    seed: int
    stop_ids: frozenset[int]
    """Sampling ends with the first of these tokens."""
    route: Route = field(default_factory=Route)
    top_p: float = 1.0
    """Only evaluations set it. Training samples from the whole distribution, as its loss assumes."""
    allowed_ids: frozenset[int] = frozenset()
    """If there are any, no other token is sampled."""
    experts_from: int | None = None
    """For router replay, the first token of the prompt whose experts are wanted. None asks for none."""
    images: tuple[PlacedImage, ...] = ()
    """The images of `prompt_ids`, in order. Equal ids with other images are another prompt."""

    @property
    def prompt(self) -> TokenArray:
        """`prompt_ids` as the array in which they are stored, without the cost of making a list."""
        return kept_array(self, "prompt_ids")

    @property
    def max_cached(self) -> int:
        """How many of the prompt's tokens are wanted neither for their logits nor for their experts."""
        return len(self.prompt) - 1 if self.experts_from is None else self.experts_from

    def after(self, done: "Completion") -> "Request":
        """Return the request that continues this one, after the tokens in `done`."""
        # With the same seed, the continuation would repeat the random draws of the first tokens.
        seed = derive_seed(self.seed, len(done.ids)) if done.ids else self.seed
        # The model has not read the last token of `done` yet, so that has no experts.
        experts_from = None if self.experts_from is None else self.experts_from + len(done.experts)
        return replace(
            self,
            prompt_ids=as_field(self.prompt + done.ids),
            max_tokens=self.max_tokens - len(done.ids),
            seed=seed,
            experts_from=experts_from,
        )


@dataclass(frozen=True)
class Completion:
    """Sampled tokens. The three lists have one entry for each token, and `+` concatenates them."""

    ids: list[int]
    """They include the stop token, if one was sampled."""
    logprobs: list[float]
    """Under the distribution that each token was drawn from, so after the temperature."""
    versions: list[int]
    """The version of the weights that sampled each token."""
    experts: RoutedExperts = field(default=NO_EXPERTS, compare=False)
    """Those of the tokens that the model read, from the request's `experts_from` to the last but one."""

    def __add__(self, more: "Completion") -> "Completion":
        return Completion(
            self.ids + more.ids,
            self.logprobs + more.logprobs,
            self.versions + more.versions,
            self.experts + more.experts,
        )

    def first(self, tokens: int) -> "Completion":
        """Return the completion as if it had ended after so many tokens."""
        dropped = len(self.ids) - tokens
        experts = self.experts[: len(self.experts) - dropped]
        return Completion(self.ids[:tokens], self.logprobs[:tokens], self.versions[:tokens], experts)


NOTHING = Completion([], [], [])
"""The result of a request that was interrupted before its first token."""


class Engine(ABC):
    """Samples completions from the newest weights that it was given. Call `load` first, and `close` last."""

    colocated = False
    """Whether it needs the trainer's GPUs to itself, from each `load` to the next `sleep`."""

    async def generate(self, request: Request) -> Completion:
        """Sample one completion, up to a stop token or `max_tokens`.

        New weights, a sleep or a lost server may interrupt it. It then goes on from the tokens so far, so
        one completion can have tokens of several versions.
        """
        done = await self._sample(request)
        while not _is_finished(request, done):
            done += await self._sample(request.after(done))
        return done

    @abstractmethod
    async def _sample(self, request: Request) -> Completion:
        """Sample until the request ends or is interrupted, perhaps before its first token."""

    @abstractmethod
    async def load(self, weights: Path, version: int) -> None:
        """Interrupt all requests, and switch to new weights with an empty prefix cache.

        Args:
            weights: The folder of a model or of a LoRA adapter.
            version: The number that the tokens sampled from these weights will carry.
        """

    @abstractmethod
    async def close(self) -> None:
        """Stop all work and free what the engine holds."""

    async def sleep(self) -> None:  # noqa: B027 - an engine on other GPUs has nothing to do
        """Free memory for an update. A colocated engine gives its GPUs up until the next `load`."""

    def weights_in_use(self) -> set[Path]:
        """Return the paths of earlier weights that may still be read, and so must not be deleted."""
        return set()

    def replicas(self) -> dict[str, int]:
        """Return the name and the number of GPUs of each server that is up on GPUs of its own."""
        return {}

    def expect(self, *, first: bool = True) -> Callable[[], None]:
        """Announce an episode's next request, so that an engine that forms batches can wait for it.

        Args:
            first: Whether it is the episode's first request.

        Returns:
            A function to call just before making the request, or once it is known that none will come.
        """
        return lambda: None


def _is_finished(request: Request, completion: Completion) -> bool:
    """Tell whether a completion has reached its request's limit, or ends in a stop token."""
    if len(completion.ids) >= request.max_tokens:
        return True
    return bool(completion.ids) and completion.ids[-1] in request.stop_ids
